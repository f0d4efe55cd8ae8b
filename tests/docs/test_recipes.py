"""The deployment recipes ask for what a server needs, and the README claims the versions that are checked."""

import re

import yaml

from tests.docs import manual


def recipe(language, anchor):
    (code,) = [one.code for one in manual.snippets(language) if one.name == f"deployment.md#{anchor}"]
    return code


def test_the_unit_finds_its_secret_without_the_specifier_that_systemd_249_lacks():
    unit = recipe("ini", "systemd")
    name = re.search(r"^LoadCredential=(\w+):", unit, re.MULTILINE)[1]
    assert f"--secret-file ${{CREDENTIALS_DIRECTORY}}/{name}\n" in unit
    assert "%d" not in unit


def test_containers_get_a_gpu_and_shared_memory():
    assert {"--gpus", "--shm-size"} <= set(recipe("sh", "containers").split())
    pod = yaml.safe_load(recipe("yaml", "containers"))
    (container,), volumes = pod["containers"], {volume["name"]: volume for volume in pod["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
    assert container["resources"]["limits"].keys() == {"nvidia.com/gpu", "cpu", "memory"}
    assert mounted["/dev/shm"]["emptyDir"]["medium"] == "Memory"
    assert container["args"][container["args"].index("--config") + 1].rpartition("/")[0] in mounted


def test_the_slurm_job_and_its_step_ask_for_cpus():
    for start in ("#SBATCH", "srun"):
        assert re.search(rf"^{start} .*--cpus-per-task=", recipe("sh", "slurm"), re.MULTILINE)


def test_the_readme_the_package_and_the_script_name_the_same_versions():
    readme, project, script = (
        (manual.ROOT / name).read_text("utf-8")
        for name in ("README.md", "pyproject.toml", "scripts/test-versions")
    )
    (oldest, old_torch), (newest, new_torch) = re.findall(r"_PYTHON:-([\d.]+)} torch=([\d.]+)", script)
    assert f"Python {oldest} to {newest}" in readme and f"torch {old_torch} to {new_torch}" in readme
    assert f'requires-python = ">={oldest}"' in project and f'"torch>={old_torch}"' in project
    assert re.findall(r"Python :: ([\d.]+)", project)[-1] == newest
