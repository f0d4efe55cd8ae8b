"""Names, factories and checkpoints, as an operator gives them."""

import argparse
import random
import sys

import numpy
import pytest
import safetensors.torch
import torch
from torch import nn

from experts.errors import ExpertsError, UsageError
from experts.server.hosting import loading
from experts.server.hosting.weights import load_weights


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, with what is imported from it forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)
    yield tmp_path
    for name in set(sys.modules) - before:
        if str(tmp_path) in str(vars(sys.modules[name]).get("__file__")):
            del sys.modules[name]


def block():
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def same(a, b):
    return all(
        torch.equal(x, y) for x, y in zip(a.state_dict().values(), b.state_dict().values(), strict=True)
    )


def test_ranges_exclude_their_end_and_repeats_count_once():
    assert loading.expand_names(["l3.ffn.10", "moe.9:11", "moe.9"]) == ["l3.ffn.10", "moe.9", "moe.10"]


@pytest.mark.parametrize(
    "word", ["ffn", "ffn.", "0", "", "a b.0", "ffn.01", "moe.3:3", "moe.0:", "moe.0:999999"]
)
def test_a_bad_name_is_refused(word):
    with pytest.raises(UsageError, match=repr(word)):
        loading.expand_names([word])


def test_arguments_are_json_or_else_text():
    pairs = ["dim=8", "act=relu", "bias=false", "sizes=[1, 2]", "rule=a=b", "none="]
    expected = {"dim": 8, "act": "relu", "bias": False, "sizes": [1, 2], "rule": "a=b", "none": ""}
    assert loading.parse_arguments(pairs, "--arg") == expected


def test_python_spellings_of_constants_are_not_taken_for_text():
    assert loading.parse_arguments(["a=False", "b=True", "c=None"], "--arg") == {
        "a": False,
        "b": True,
        "c": None,
    }


@pytest.mark.parametrize("spec", ["own_model.py:make", "own_model:make"])
def test_a_factory_is_found_by_file_or_module_with_its_neighbours(folder, spec):
    (folder / "own_sizes.py").write_text("DIM = 5")
    (folder / "own_model.py").write_text("from own_sizes import DIM\ndef make(): return DIM")
    assert loading.find_callable(spec, "--module")() == 5


def test_a_file_named_like_a_loaded_module_does_not_replace_it(folder):
    (folder / "random.py").write_text("def make(): return 1")
    assert loading.find_callable("random.py:make", "--module")() == 1
    assert sys.modules["random"] is random


@pytest.mark.parametrize(
    ("spec", "source", "reason"),
    [
        ("own.py", "", "should be file.py:callable"),
        ("gone.py:make", "", "there is no file"),
        ("own.py:mak", "def make(): ...", "it defines: make"),
        ("own.py:size.make", "size = 3", "has no 'size.make'"),
        ("own.py:size", "size = 3", "not a function or a class"),
        ("own.py:net", "import torch\nnet = torch.nn.ReLU()", "not a function or a class"),
        ("own.py:make", "\n1 / 0", r"ZeroDivisionError.*own.py, line 2"),
        ("own.py:make", "def make(:", "SyntaxError"),
        ("own.py:make", "raise SystemExit(0)", "__main__"),
        ("no_such_package.model:make", "", "No module named"),
    ],
)
def test_a_wrong_factory_is_refused_with_the_reason(folder, spec, source, reason):
    (folder / "own.py").write_text(source)
    with pytest.raises(UsageError, match=reason):
        loading.find_callable(spec, "--module")


def test_the_seed_and_the_name_alone_decide_the_first_weights():
    def draws(name, seed):
        def make():
            return nn.ParameterList([torch.tensor([random.random(), numpy.random.rand(), torch.rand(())])])

        return loading.build(make, {}, name, seed)[0]

    assert torch.equal(draws("ffn.0", 0), draws("ffn.0", 0))
    assert (draws("ffn.0", 0) != draws("ffn.1", 0)).all()
    assert (draws("ffn.0", 0) != draws("ffn.0", 1)).all()


@pytest.mark.parametrize(("factory", "reason"), [(nn.Linear, "in_features"), (dict, "not a torch.nn.Module")])
def test_a_factory_that_makes_no_module_is_refused(factory, reason):
    with pytest.raises(UsageError, match=reason):
        loading.build(factory, {}, "ffn.0", 0)


SAVERS = {
    "safetensors": safetensors.torch.save_file,
    "state_dict": torch.save,
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "wrapped": lambda state, path: torch.save(
        {"model": state, "optimizer": {0: torch.ones(1)}, "step": 3}, path
    ),
    "lightning": lambda state, path: torch.save({"state_dict": under("model.", state)}, path),
    "ddp": lambda state, path: torch.save(under("module.", state), path),
    "compiled": lambda state, path: safetensors.torch.save_file(under("_orig_mod.", state), path),
    "all three": lambda state, path: torch.save({"model": under("_orig_mod.module.", state)}, path),
}


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("prefix", ["", "layers.3.experts.{index}."])
def test_checkpoints_load_as_people_save_them(tmp_path, saver, prefix):
    saved, loaded = block(), block()
    SAVERS[saver](under(prefix.format(index=1), saved.state_dict()), tmp_path / "weights.bin")
    load_weights({"moe.1": loaded}, tmp_path / "weights.bin", prefix)
    assert same(saved, loaded)


def test_the_content_and_not_the_suffix_tells_the_format(tmp_path):
    saved, loaded = block(), block()
    torch.save(saved.state_dict(), tmp_path / "weights.safetensors")
    load_weights({"ffn.0": loaded}, tmp_path / "weights.safetensors")
    assert same(saved, loaded)


def test_expert_1_does_not_take_the_keys_of_expert_10(tmp_path):
    saved, loaded = nn.ModuleList(block() for _ in range(11)), {"moe.1": block(), "moe.10": block()}
    torch.save(saved.state_dict(), tmp_path / "all.pt")
    load_weights(loaded, tmp_path / "all.pt", "{index}")
    assert same(saved[1], loaded["moe.1"])
    assert same(saved[10], loaded["moe.10"])


def test_tied_weights_need_only_one_of_their_names(tmp_path):
    saved, loaded = (nn.Sequential(*[nn.Linear(2, 2)] * 2) for _ in range(2))
    safetensors.torch.save_model(saved, tmp_path / "tied")
    load_weights({"ffn.0": loaded}, tmp_path / "tied")
    assert same(saved, loaded)


@pytest.mark.parametrize(
    ("content", "fix"),
    [
        (
            under("layers.3.experts.0.", block().state_dict()),
            r"--weights-prefix 'layers.3.experts.\{index\}.'",
        ),
        ({"ema": block().state_dict()}, "--weights-prefix 'ema.'"),
        ({"0.weight": torch.ones(3, 2)}, "lacks 0.bias"),
        ({**block().state_dict(), "head": torch.ones(1)}, "also has head"),
        ({**block().state_dict(), "0.bias": torch.ones(9)}, "size mismatch for 0.bias"),
        (block(), r"model.state_dict\(\)"),
        ({"model": block().state_dict(), "args": argparse.Namespace()}, r"Namespace.*state_dict\(\)"),
        (b"version https://git-lfs", "git lfs pull"),
        (b"", "neither safetensors nor"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_with_the_fix(tmp_path, content, fix):
    path = tmp_path / "weights.pt"
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        torch.save(content, path)
    with pytest.raises(ExpertsError, match=fix):
        load_weights({"moe.0": block()}, path)


@pytest.mark.parametrize("wrap", [lambda module: module, nn.Sequential], ids=["module", "weights"])
def test_a_factory_that_gives_two_experts_the_same_weights_is_refused(wrap):
    shared = nn.Linear(2, 2)
    loading.build(lambda: wrap(shared), {}, "ffn.0", 0)
    with pytest.raises(UsageError, match=r"gave ffn\.1 the module or a weight of ffn\.0"):
        loading.build(lambda: wrap(shared), {}, "ffn.1", 0)
