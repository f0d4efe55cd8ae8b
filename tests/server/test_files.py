"""A client never mixes replicas whose calls read different files or environment variables."""

import functools
import itertools
import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from experts import BalancedRemoteExpert
from experts.errors import NoReplicaError
from experts.server.hosting import attributes, identity
from experts.server.options import ServerOptions
from experts.server.server import Server
from tests.helpers import assert_same, eventually, serving
from tests.modules import Ffn

X = torch.ones(2, 4)
_NAMES = (f"files{count}." for count in itertools.count())
FORMATS = {
    "json": (lambda n: Path("scale").write_text(str(n)), lambda: json.loads(Path("scale").read_text())),
    "numpy": (lambda n: numpy.save("scale.npy", n), lambda: numpy.load("scale.npy").item()),
    "torch": (lambda n: torch.save(torch.tensor(n), "scale.pt"), lambda: torch.load("scale.pt")),
    "safetensors": (lambda n: save_file({"n": torch.tensor(n)}, "n.st"), lambda: load_file("n.st")["n"]),
}
write_scale, read_scale = FORMATS["json"]


class Untried(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, x):
        return x * self.scale()


class Tried(Untried):
    def example_inputs(self, rows):
        return torch.ones(rows, 4)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def serve(dht, prefix, modules):
    named = {f"{prefix}{index}": module for index, module in modules.items()}
    return Server(dht, lambda: (named, ""), ServerOptions(device="cpu"))


def identities(dht, modules):
    with serve(dht, next(_NAMES), modules) as server:
        return [record.identity for record in server.records()]


@pytest.mark.parametrize(("write", "read"), FORMATS.values(), ids=FORMATS)
def test_a_files_content_counts_and_its_folder_does_not(dht, tmp_path, monkeypatch, write, read):
    found = []
    for host, scale in enumerate([2, 2, 3]):
        (folder := tmp_path / str(host)).mkdir()
        monkeypatch.chdir(folder)
        write(scale)
        found.append(identities(dht, {0: Tried(read)}))
    assert found[0] == found[1] != found[2]


def test_an_experts_files_count_whichever_twins_it_is_hosted_with(dht):
    def last(*indices):
        shared = functools.cache(lambda: read_scale())

        def make(own):
            return Tried(lambda: shared() * int(own.read_text()))

        return identities(dht, {index: make(Path(f"own{index}")) for index in indices})[-1]

    write_scale(2)
    for index in range(2):
        Path(f"own{index}").write_text(str(index))
    assert (first := last(0, 1)) == last(1)
    write_scale(3)
    assert first != (second := last(0, 1))
    Path("own1").write_text("5")
    assert second != last(0, 1)


def test_a_variable_of_the_environment_counts_unless_it_is_ignored(dht, monkeypatch):
    found = []
    for value in "23":
        monkeypatch.setenv("GAIN", value)
        modules = {index: Tried(lambda: int(os.environ["GAIN"])) for index in range(2)}
        modules[1].identity_ignores = ("GAIN",)
        found.append(identities(dht, modules))
    assert [one == other for one, other in zip(*found, strict=True)] == [False, True]


def test_code_the_systems_files_and_what_it_writes_or_ignores_do_not_count(dht, tmp_path, monkeypatch):
    def scale():
        import fresh_helper

        Path("log").write_text(Path("/proc/self/stat").read_text())
        return fresh_helper.ONE + len([Path(name).read_text() for name in ("log", "pace", "orders/one")])

    Path("orders").mkdir()
    for name in ("fresh_helper.py", "pace", "orders/one"):
        Path(name).write_text("ONE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    module = Tried(scale)
    module.folder, module.identity_ignores = tmp_path / "orders", ("folder", "pace")
    assert identities(dht, {0: module}) == [identity.examine(module).identity]
    del sys.modules["fresh_helper"]


def test_an_ordinary_module_is_not_watched():
    assert attributes.outside(Ffn()) is None
    assert attributes.outside(Tried(lambda: torch.ones(1).add(numpy.pi))) is None


@pytest.mark.parametrize("kind", [Untried, Tried])
def test_a_file_that_is_read_or_changed_after_the_start_is_not_mixed(dht, kind):
    write_scale(2)
    with (
        serve(dht, prefix := next(_NAMES), {0: kind(read_scale)}),
        BalancedRemoteExpert(dht=dht, uid_prefix=prefix, wait_timeout=0.5) as expert,
    ):
        assert_same(expert(X), 2 * X)
        write_scale(2)
        assert_same(expert(X), 2 * X)
        write_scale(3)
        with pytest.raises(NoReplicaError, match="its file 'scale' differs"):
            expert(X)


def test_a_client_stays_with_the_file_of_its_first_reply(dht, tmp_path):
    class OnItsHost(Untried):
        identity_ignores, recheck = ("home",), False

        def forward(self, x):
            os.chdir(*self.home)  # the servers share this process
            return super().forward(x)

    prefix = next(_NAMES)
    with ExitStack() as stack:
        for scale in "23":
            (folder := tmp_path / scale).mkdir()
            (folder / "scale").write_text(scale)
            module = OnItsHost(read_scale)
            module.home = [folder]
            stack.enter_context(serve(dht, prefix, {0: module}))
        expert = stack.enter_context(BalancedRemoteExpert(dht=dht, uid_prefix=prefix))
        eventually(lambda: len(serving(expert)) == 2)
        sums = set()

        def both_have_answered():
            sums.add(expert(X).sum().item())
            return any(stats.failures for stats in expert.expert_balancer.stats())

        eventually(both_have_answered)
        assert len(sums) == 1
