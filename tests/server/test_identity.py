"""Replicas share an identity exactly when they would give the same numbers."""

import dataclasses
import enum
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from experts.errors import UsageError
from experts.server.hosting import identity, loading

TEMPLATE = """
import functools
import torch
import torch.nn.functional as F
from torch import nn
import own_helpers
from own_helpers import neighbour

SPEED = 1.0
GLOBAL = F.{glob}
PARTIAL = functools.partial(F.{partial})

def helper(x):
    return F.{helper}(x)

class Callable:
    def __call__(self, x):
        return F.{called}(x)

class Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return F.{function}(x)

class Block(nn.Module):
    shared = torch.{shared}

    def __init__(self, dim, layer, attribute):
        super().__init__()
        self.linear, self.layer, self.attribute = nn.Linear(dim, dim), layer, attribute
        self.speed, self.called = SPEED, Callable()

    @property
    def chosen(self):
        return F.{prop}

    def forward(self, x, default=F.{default}):
        # comment
        assert x.ndim in {{2, 3}} and x.device.type in {{"cpu", "cuda", "mps"}}
        x = Custom.apply(own_helpers.dotted(neighbour(helper(PARTIAL(GLOBAL(x))))))
        return F.{call}(self.attribute(self.layer(self.linear(x))))

def make(dim=4, unused=0):
    return Block(dim, nn.{layer}(), lambda x: F.{attribute}(x))
"""
HELPERS = """
import torch.nn.functional as F
def neighbour(x): return F.{neighbour}(x)
def dotted(x): return F.{dotted}(x)
"""
PLACES = "glob partial helper called function shared prop default call attribute neighbour dotted".split()  # noqa: SIM905
PRINT_IDENTITY = """
import sys
from experts.server.hosting import identity
from experts.server.hosting import loading
factory = loading.find_callable(sys.argv[1], "--module")
module = loading.build(factory, {}, "ffn.0", 0)
print(identity.identify(module, identity.architecture(module, identity.describe_factory(factory, {}))))
"""


def write(path, edit=str, **changes):
    words = {**dict.fromkeys(PLACES, "relu"), "layer": "ReLU", **changes}
    path.parent.mkdir()
    path.write_text(edit(TEMPLATE.format(**words)))
    path.with_name("own_helpers.py").write_text(HELPERS.format(**words))
    return f"{path}:make"


def of_module(module, factory=""):
    return identity.identify(module, identity.architecture(module, factory))


def of_spec(spec, seed=0, **arguments):
    path = list(sys.path)
    try:
        factory = loading.find_callable(spec, "--module")
        module = loading.build(factory, arguments, "ffn.0", seed)
        return of_module(module, identity.describe_factory(factory, arguments))
    finally:
        sys.path[:] = path
        for name in ("own_model", "own_helpers"):
            sys.modules.pop(name, None)


@pytest.fixture
def spec(tmp_path):
    return write(tmp_path / "first" / "own_model.py")


def test_another_path_other_comments_and_another_process_change_nothing(tmp_path, spec):
    def reword(text):
        return "# A header\n" + text.replace("        # comment", '        """Docs."""\n\n# at the margin')

    moved = write(tmp_path / "second" / "renamed.py", reword)
    hash_seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
    printed = subprocess.check_output(
        [sys.executable, "-c", PRINT_IDENTITY, moved], env=environment, timeout=120
    )
    assert printed.decode().strip() == of_spec(spec)


@pytest.mark.parametrize("place", [*PLACES, "layer"])
def test_another_activation_is_another_expert_wherever_it_is_named(tmp_path, spec, place):
    other = write(tmp_path / "second" / "own_model.py", **{place: "Tanh" if place == "layer" else "tanh"})
    assert of_spec(other) != of_spec(spec)


def test_other_weights_or_arguments_are_another_expert(spec):
    assert len({of_spec(spec), of_spec(spec, seed=1), of_spec(spec, unused=1)}) == 3


def test_the_order_of_arguments_changes_nothing(spec):
    assert of_spec(spec, dim=3, unused=1) == of_spec(spec, unused=1, dim=3)


def test_buffers_settings_dtypes_and_hooks_count_without_a_factory():
    modules = [nn.BatchNorm1d(2) for _ in range(7)]
    modules[1].running_mean += 1
    modules[2].eps = 0.1
    modules[3].bfloat16()
    modules[4].register_forward_hook(lambda module, inputs, output: -output)
    modules[5].steps = [torch.relu]
    modules[6].steps = [torch.tanh]
    assert len(set(map(of_module, modules))) == len(modules)
    assert of_module(modules[0]) == of_module(nn.BatchNorm1d(2).eval())


def test_attention_layers_with_equal_weights_differ_by_their_settings():
    def of_layer(heads=2, **settings):
        torch.manual_seed(0)
        return of_module(nn.TransformerEncoderLayer(8, heads, 8, **settings))

    assert of_layer() == of_layer()
    assert len({of_layer(), of_layer(4), of_layer(norm_first=True), of_layer(batch_first=True)}) == 4


@pytest.mark.filterwarnings("ignore")  # torch is moving quantization to another package
def test_quantized_weights_count():
    def of_quantized(seed):
        torch.manual_seed(seed)
        return of_module(torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4, bias=False))))

    assert of_quantized(0) == of_quantized(0) != of_quantized(1)


def test_a_lazy_module_is_refused_with_the_fix():
    with pytest.raises(UsageError, match="call the module once"):
        of_module(nn.LazyLinear(3))


PYTHONS_OWN = """
import dataclasses, enum, typing
from torch import nn

class Kind(enum.Enum):
    A = 1

    def gain(self):
        return {gain}

@dataclasses.dataclass
class Config:
    size: int = 1

class Pair(typing.NamedTuple):
    left: int

class Expert(nn.Module):
    def forward(self, x):
        return x * Kind.A.gain() * Config().size * Pair(1).left
"""


def test_what_python_adds_to_an_enum_or_a_record_counts_only_for_older_checkpoints(tmp_path):
    def examine(name, gain=2, other_python=False):
        (file := tmp_path / f"{name}.py").write_text(PYTHONS_OWN.format(gain=gain))
        expert = loading.find_callable(f"{file}:Expert", "--module")
        if other_python:
            source = sys.modules[name]
            source.Kind._new_hook_ = staticmethod(enum.unique)
            source.Config.__replace__ = dataclasses.replace
            del source.Pair._asdict
        return identity.examine(expert(), identity.describe_factory(expert, {}))

    first, later = examine("on_this_python"), examine("on_another_python", other_python=True)
    assert first.identity == later.identity != examine("with_another_gain", gain=3).identity
    assert first.former != later.former
