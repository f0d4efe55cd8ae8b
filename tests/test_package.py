"""The wheel holds what an install needs, and nothing else."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGES = [ROOT / "balancer", ROOT / "experts", ROOT / "cli" / "experts_cli"]


def test_the_wheel_has_three_typed_packages_the_command_and_the_licence(tmp_path):
    build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, ROOT]
    subprocess.run(build, check=True, timeout=150)
    (path,) = tmp_path.glob("balanced_experts-*-py3-none-any.whl")
    with zipfile.ZipFile(path) as wheel:
        names = set(wheel.namelist())
        metadata = {name.partition("/")[2]: wheel.read(name) for name in names if ".dist-info/" in name}

    sources = {
        str(file.relative_to(package.parent)) for package in PACKAGES for file in package.rglob("*.py")
    }
    markers = {f"{package.name}/py.typed" for package in PACKAGES}
    page = {str(file.relative_to(ROOT)) for file in (ROOT / "experts/dashboard/static").iterdir()}
    kernels = {str(file.relative_to(ROOT)) for file in (ROOT / "experts/models/kernels").glob("*.[ch]")}
    assert {name for name in names if ".dist-info/" not in name} == sources | markers | page | kernels
    assert b"experts = experts_cli.main:main" in metadata["entry_points.txt"]
    assert "licenses/LICENSE" in metadata


def test_the_scripts_refuse_python_3_10_for_an_extra_before_installing_anything(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    old = tmp_path / "python"
    old.write_text(
        f'#!/bin/sh\nexec "{sys.executable}" -c "import sys; sys.version_info = (3, 10, 13); $2"\n'
    )
    old.chmod(0o700)
    env = os.environ | {"PYTHON": str(old)}
    result = subprocess.run([tmp_path / "scripts/test"], env=env, capture_output=True, text=True, timeout=30)
    assert result.returncode == 1 and "is not Python 3.11 or newer" in result.stderr
    assert not (tmp_path / ".venv").exists()
