"""Attributes and globals count in an identity, and nothing that varies between a factory's servers does."""

import enum
import os
import runpy
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import cloudpickle
import pytest
import torch
from torch import nn

from experts.errors import UsageError
from experts.server.hosting import identity
from experts.server.options import ServerOptions
from experts.server.server import Server
from experts.swarm.dial import doctor
from experts.swarm.node.dht import addresses
from experts.swarm.node.peers import parse_peers
from tests.server import attributed
from tests.server.attributed import KINDS, make

ELSEWHERE = """
import pickle, sys
from experts.server.hosting.identity import examine
from tests.server.attributed import KINDS, make
print(examine(make([kind(1) for kind in KINDS.values()])).identity)
print(examine(pickle.load(sys.stdin.buffer)).identity)
"""


def of(module):
    return identity.examine(module).identity


def differences(one, other):
    return {name for name, _ in one.aspects.items() ^ other.aspects.items()}


@pytest.mark.parametrize("kind", KINDS)
def test_an_attribute_of_any_kind_counts(kind):
    assert of(make(KINDS[kind](1))) == of(make(KINDS[kind](1))) != of(make(KINDS[kind](2)))


@pytest.mark.parametrize(
    ("owner", "name", "named"),
    [
        (attributed, "SCALE", {"global SCALE"}),
        (attributed, "HELPED", {"global HELPED"}),
        (attributed, "DECORATED", {"global DECORATED"}),
        (attributed.ARGS, "gain", {"global ARGS.gain"}),
        (attributed.Everything, "shared", {"attribute shared"}),
        (attributed, "UNREAD", set()),
        (attributed, "RANK", set()),
        (attributed.ARGS, "pid", set()),
    ],
)
def test_a_global_counts_if_a_call_reads_it(monkeypatch, owner, name, named):
    before = identity.examine(make())
    monkeypatch.setattr(owner, name, 2.0)
    after = identity.examine(make())
    assert (differences(before, after), before.identity != after.identity) == (named, bool(named))


@pytest.mark.parametrize(
    "change",
    [
        lambda module: module.set_value(2),
        lambda module: module.table.mul_(2),
        lambda module: module.options.update(gain=2),
        lambda module: setattr(module.config, "eps", 2),
        lambda module: setattr(module.meter, "decay", 2),
    ],
)
def test_a_setting_counts_beside_what_calls_change_or_the_user_leaves_out(change):
    change(module := make())
    assert of(module) != of(make())


def test_calls_modes_and_devices_change_nothing():
    module = make()
    before = identity.examine(module)
    module(torch.ones(2, 2))
    module.eval()
    module.device, module.stream = "cuda:1", None
    assert differences(before, identity.examine(module)) == set()


def test_another_process_folder_or_hash_seed_changes_nothing_even_for_a_pickled_class(tmp_path):
    gain = 2

    class ByValue(nn.Module):
        names = frozenset("abcd")

        def forward(self, x):
            return x * gain * attributed.SCALE * len(self.names)

    path = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    printed = subprocess.check_output(
        [sys.executable, "-c", ELSEWHERE],
        input=(pickled := cloudpickle.dumps(ByValue())),
        env={**os.environ, "PYTHONHASHSEED": seed, "PYTHONPATH": path},
        cwd=tmp_path,
        timeout=120,
    )
    here = [make([kind(1) for kind in KINDS.values()]), cloudpickle.loads(pickled)]
    assert printed.decode().split() == list(map(of, here))


def test_an_instance_can_leave_out_its_own_and_its_submodules_attributes():
    def wrapped(value, ignored):
        module = nn.Sequential(make(value))
        module.identity_ignores = ignored
        return of(module)

    assert wrapped(1, "0.value") == wrapped(2, ["0.value"]) != wrapped(2, ())
    with pytest.raises(UsageError, match="identity_ignores should hold names"):
        wrapped(1, 5)


def test_settings_that_a_librarys_layer_does_not_show_count():
    assert of(nn.Upsample(4, mode="linear", align_corners=True)) != of(nn.Upsample(4, mode="linear"))


def test_a_transformers_config_counts_but_not_its_folder():
    transformers = pytest.importorskip("transformers")
    configs = [transformers.LlamaConfig(rms_norm_eps=eps) for eps in (0.1, 0.1, 0.2)]
    configs[1].name_or_path = "/elsewhere"
    first, moved, other = (of(make(config)) for config in configs)
    assert first == moved != other


def test_the_folder_that_a_transformers_model_came_from_does_not_count():
    transformers = pytest.importorskip("transformers")

    def loaded_from(folder):
        torch.manual_seed(0)
        config = transformers.PretrainedConfig(name_or_path=folder)
        return of(nn.Sequential(transformers.PreTrainedModel(config)))

    assert loaded_from("/here") == loaded_from("/there")


def test_how_a_helpers_library_is_installed_does_not_count(tmp_path, monkeypatch):
    (user := tmp_path / "user.py").write_text("from own_library import act\nstep = lambda x: act(x)")
    found = set()
    for folder in (tmp_path / "site-packages", tmp_path / "src"):
        folder.mkdir()
        (folder / "own_library.py").write_text("def act(x): return x.relu()")
        monkeypatch.syspath_prepend(folder)
        found.add(of(make(runpy.run_path(str(user))["step"])))
        del sys.modules["own_library"]
    assert len(found) == 1


def test_an_enum_class_counts_by_its_members():
    kinds = [enum.Enum("Kind", {"A": value}) for value in (1, 1, 2)]
    kinds[1]._of_another_python_ = []
    first, same, other = (identity.examine(make(kind)).aspects["attribute value"] for kind in kinds)
    assert first == same != other


def test_scratch_space_that_calls_fill_by_slices_does_not_count():
    class Scratch(nn.Module):
        def __init__(self):
            super().__init__()
            self.stored, self.added, self.nested = torch.rand(3, 4)

        def forward(self, x):
            self.stored[: len(x)] = x
            self.added[: len(x)] += x
            self.nested[1:][0] = 1

    assert of(Scratch()) == of(Scratch())


def test_a_table_that_experts_share_is_read_once():
    class Counted(frozenset):
        def __iter__(self):
            reads.append(1)
            return super().__iter__()

    reads, memo, table = [], {}, Counted(["a", "b"])
    first = identity.examine(make(table), memo=memo)
    reads.clear()
    assert (identity.examine(make(table), memo=memo), reads) == (first, [])


def test_the_doctor_names_the_attribute_that_sets_replicas_apart(dht):
    def serve(value):
        return Server(dht, lambda: ({"apart.0": make(value)}, ""), ServerOptions(device="cpu"))

    with serve("private"), serve("other"):
        findings = [text for _, text in doctor.examine(parse_peers(addresses(dht)), nullcontext(dht))]
    (found,) = [text for text in findings if "replicas of apart.0" in text]
    assert "differ in attribute value, so" in found
