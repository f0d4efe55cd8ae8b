"""The compiled kernels, against float64, and what happens where they cannot be compiled."""

import copy
import logging
import shutil

import pytest
import torch
from torch.nn import functional
from transformers import DynamicCache

from experts.models.kernels import compiled
from experts.models.kernels.linear import linear, linears
from experts.models.kernels.matrices import Matrices
from experts.models.kernels.token import TokenForward
from experts.packed import PackedWeight, layouts, quantize
from tests.models import tiny

pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="they need AVX2"
)


@pytest.fixture(autouse=True)
def without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def weight_of(kind, shape, monkeypatch):
    weight = torch.randn(shape).bfloat16()
    if kind.startswith("int4"):
        monkeypatch.setattr(layouts, "_kernel_tile", lambda: int(kind[-2:]))  # another processor's too
    return weight if kind == "bfloat16" else quantize(weight, kind[:4]).for_kernel()


def exact(weight):
    return (weight.to(torch.float32).unpack() if isinstance(weight, PackedWeight) else weight).double()


@pytest.mark.parametrize(
    ("kind", "rows", "columns"),
    [
        *((kind, *shape) for kind in ("bfloat16", "int8") for shape in [(1, 8), (131, 40), (70, 4104)]),
        *((kind, *shape) for kind in ("int4/32", "int4/64") for shape in [(64, 32), (192, 4128)]),
    ],
)
def test_products_are_exact_to_float32_whatever_the_threads(monkeypatch, kind, rows, columns):
    counts = [1, 0, 2, 3, 4, 5, 6, 7, 40]
    weight, bias = weight_of(kind, (len(counts), rows, columns), monkeypatch), torch.randn(len(counts), rows)
    x, matrices = torch.randn(sum(counts), columns), Matrices.of([weight], [bias := bias.bfloat16()])
    due = torch.cat(list(map(functional.linear, x.double().split(counts), exact(weight), bias.double())))
    y = matrices.times(x, counts, 1)
    torch.testing.assert_close(y.double(), due, rtol=0, atol=2e-5 * columns**0.5)
    assert torch.equal(matrices.times(x, counts, 3), y)
    with pytest.raises(ValueError, match="cannot take"):
        matrices.times(x[1:], counts, 1)


@pytest.mark.parametrize("kind", ["bfloat16", "int8", "int4/32"])
@pytest.mark.parametrize("counts", [[1, 1, 1], [1, 5, 300]])
def test_an_expert_gets_the_same_bits_alone_and_with_others(monkeypatch, kind, counts):
    monkeypatch.setattr(layouts.AffineInt4, "kernel", lambda *_: None)  # torch's has a tile of its own
    weights = [weight_of(kind, (64, 96), monkeypatch) for _ in counts]
    x = torch.randn(sum(counts), 96).bfloat16()
    alone = torch.cat(list(map(linear, x.split(counts), weights)))
    assert torch.equal(linears(x, counts, weights, [None] * 3, servers=2), alone)


def test_what_they_cannot_read_is_left_to_torch():
    weight = torch.randn(16, 24).bfloat16()
    assert Matrices.of([weight], [None])
    for other in (
        weight.T,
        weight[:, :16],
        weight[:, :12].clone(),
        weight[:0],
        weight.half(),
        weight.to("meta"),
    ):
        assert not Matrices.of([other], [None])
    assert not Matrices.of([weight], [torch.zeros(15).bfloat16()])
    assert not Matrices.of([weight, weight[:8]], [None, None])
    for x, other in [(weight[:1, :16], weight), (weight[:1], weight.view(2, 8, 24))]:
        with pytest.raises(RuntimeError):
            linear(x, other)


def layer_and_token(kind, **settings):
    layer = tiny.model(kind, num_hidden_layers=1, **settings).model.layers[0]
    for weight in layer.parameters():
        weight += 0.1 * torch.randn_like(weight) * (weight.ndim == 1)
    return copy.deepcopy(layer.bfloat16()).float(), TokenForward(layer)


@pytest.mark.parametrize(
    ("kind", "size", "past", "settings"),
    [
        ("llama", 8, 0, {"attention_bias": True, "mlp_bias": True}),
        ("llama", 80, 255, {"num_key_value_heads": 1}),
        ("qwen3", 128, 256, {}),
        ("qwen3_moe", 16, 1030, {"norm_topk_prob": False}),
        ("qwen3_moe", 16, 6, {"norm_topk_prob": True}),
        ("granitemoe", 16, 13, {"residual_multiplier": 0.3, "attention_multiplier": 5.0}),
    ],
)
def test_a_token_is_that_of_float32_rounded_once(kind, size, past, settings):
    layer, token = layer_and_token(kind, **settings, **{"head_dim": size} if size != 16 else {})
    x, angles = torch.randn(1, 1, 64).bfloat16(), torch.randn(1, 1, size // 2).repeat(1, 1, 2)
    keys, values = stored = torch.randn(2, past + 7, *token.entry).bfloat16()
    stored[:, :3] = stored[:, past + 4 :] = torch.nan  # other rows' slots

    class RoundingCache(DynamicCache):
        def update(self, *new, **_):
            self.new = torch.stack(new[:2]).bfloat16().view(2, 1, *token.entry)
            return torch.cat([stored[:, 3 : past + 3], self.new], 1).float().transpose(1, 2)[:, None]

    tables, cache = (angles.cos(), angles.sin()), RoundingCache()
    due = layer(x.float(), position_embeddings=tables, cache=cache)
    y = token(x, torch.stack(tables), keys, values, range(3, past + 4))
    torch.testing.assert_close(y.float(), due, rtol=2**-8, atol=1e-3)
    torch.testing.assert_close(stored[:, past + 3], cache.new[:, 0], rtol=2**-7, atol=1e-5)
    assert stored[:, :3].isnan().all() and stored[:, past + 4 :].isnan().all()


@pytest.mark.parametrize("where", ["x", "keys", "values"])
def test_a_token_passes_nan_on_and_refuses_slots_that_it_does_not_have(where):
    _, token = layer_and_token("mixtral")
    keys, values = torch.randn(2, 300, *token.entry).bfloat16()
    x, tables = torch.randn(1, 1, 64).bfloat16(), torch.ones(2, 16)
    {"x": x, "keys": keys, "values": values}[where][0, 0, 0] = torch.nan
    assert token(x, tables, keys, values, range(300)).isnan().all()
    with pytest.raises(ValueError, match="do not fit"):
        token(x, tables, keys, values, range(301))


def test_a_layer_with_another_activation_is_refused():
    with pytest.raises(ValueError, match="activation"):
        layer_and_token("llama", hidden_act="gelu")


def test_they_are_compiled_once_and_without_a_compiler_torch_takes_over(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compiled, "library", library := compiled.library.__wrapped__)
    monkeypatch.setattr(compiled, "_COMMAND", (*compiled._COMMAND, "-O0"))  # which is quicker
    x, weight = torch.randn(2, 1, 64).bfloat16()
    with monkeypatch.context() as patch, caplog.at_level(logging.WARNING):
        patch.setenv("PATH", "")
        assert torch.equal(linear(x, weight), functional.linear(x, weight))
        assert "without a working gcc" in caplog.text
    assert library()
    (kept,) = (tmp_path / "balanced-experts").iterdir()
    assert kept.parent.stat().st_mode & 0o077 == 0
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        assert library()
    monkeypatch.setenv("XDG_CACHE_HOME", str(kept))  # which cannot be written to
    assert library()
    monkeypatch.setenv("PATH", "")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", ".")  # as "~" is for a user without a home
    assert not library()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    kept.parent.chmod(0o777)
    assert not library()


def test_an_install_that_lacks_a_source_is_left_to_torch(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compiled, "__file__", shutil.copy(compiled.__file__, tmp_path))
    assert not compiled.library.__wrapped__()
    assert "undefined symbol" in caplog.text
