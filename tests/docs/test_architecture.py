"""The page that a newcomer reads first is true to the code."""

import ast
import re
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

from experts import BalancedRemoteExpert, local_swarm
from tests.docs import manual

PAGE = (manual.ROOT / "docs/architecture.md").read_text("utf-8")
PACKAGES = [manual.ROOT / name for name in ("balancer", "experts", "cli")]


def trace(files):
    sys.setprofile(lambda frame, event, _: files.add(frame.f_code.co_filename) if event == "call" else None)


class Traced(torch.nn.Linear):
    """Traces the thread that runs it, which on an idle server is its connection's."""

    def forward(self, x, command=None):
        if command == "start":
            self.files = set()
            trace(self.files)
        elif command == "stop":
            sys.setprofile(None)
            return list(self.files)
        return super().forward(x)


@pytest.fixture(scope="module")
def crossed():
    x, client = torch.ones(2, 4, requires_grad=True), set()
    with (
        local_swarm({"f.0": Traced(4, 4)}) as swarm,
        BalancedRemoteExpert(dht=swarm.dht, uid_prefix="f.") as f,
    ):
        f(x).sum().backward()
        f(x.detach(), "start")
        trace(client)
        try:
            f(x).sum().backward()
        finally:
            sys.setprofile(None)
        return {"client": client, "server": f(x.detach(), "stop")}


@pytest.mark.parametrize("side", ["client", "server"])
def test_the_walk_through_a_call_names_the_dozen_files_that_it_crosses(crossed, side):
    section = PAGE.split(f"### In the {side}\n")[1].split("\n#")[0]
    listed = {manual.ROOT / name for name in re.findall(r"^\d+\. `(\S+)`", section, re.MULTILINE)}
    ours = {path for path in map(Path, crossed[side]) if any(map(path.is_relative_to, PACKAGES))}
    assert ours == listed
    assert len(listed) <= 12


def test_no_two_classes_share_a_name():
    trees = [ast.parse(file.read_bytes()) for package in PACKAGES for file in package.rglob("*.py")]
    names = Counter(node.name for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
