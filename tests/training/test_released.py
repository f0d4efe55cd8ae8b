"""What was written for release 0.1.0, or by it, goes on to the numbers that it got."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.helpers import remote, reused_node, swarm_in_this_process
from tests.training import released
from tests.training.jobs import assert_alike

HERE = Path(__file__).parent


@pytest.mark.parametrize("name", released.FLAGS)
def test_its_script_resumes_from_its_file_and_again_from_a_new_one(name):
    then, prefix = torch.load(HERE / "released.pt")[name], f"{name}."
    hosted = {f"{name}.0": released.layer(0)}
    with swarm_in_this_process(hosted, node=reused_node, train="sync", **released.FLAGS[name]) as swarm:
        first = released.run(swarm.dht, prefix, range(3))
        if name == "flags":  # without them, the expert now follows the local optimizer
            assert_alike(dict(first["model"]), dict(then["saved"]["model"]))
        again = released.run(swarm.dht, prefix, [3], then["saved"])
        assert_alike(dict(released.run(swarm.dht, prefix, [4, 5], again)["model"]), dict(then["final"]))


def test_its_server_checkpoint_is_no_jobs_and_any_may_carry_on(tmp_path):
    shutil.copy(HERE / "released.safetensors", tmp_path / "plain.0.safetensors")
    options = {"train": "sync", "checkpoint_dir": tmp_path, "adopt_checkpoint": True}
    local, final = released.layer(0), torch.load(HERE / "released.pt")["plain"]["final"]
    local.load_state_dict({key: final[f"1.{key}"] for key in ("weight", "bias")})
    with swarm_in_this_process({"plain.0": released.layer(0)}, node=reused_node, **options) as swarm:
        expert = remote(swarm, "plain.")
        for model in (local, expert):
            model(torch.ones(1, 2).double()).square().sum().backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
        assert_alike(expert, local)
