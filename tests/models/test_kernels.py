"""Sessions take other kernels than transformers, and give its numbers to rounding."""

import pickle
from contextlib import ExitStack

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

from experts import RemoteModelForCausalLM
from experts.kv_cache import KVCache
from experts.models.blocks.loading import BlockLoader, CheckpointBlocks
from experts.models.kernels import compiled
from experts.models.kernels.linear import StepLinear, linear
from experts.models.kernels.stacks import StackForward
from experts.models.kernels.token import LAYERS
from experts.models.storage.checkpoint import Checkpoint
from experts.packed import quantize
from experts.server.compute.adapters import HostedAdapter
from experts.server.compute.low_rank import Term
from experts.server.hosting import identity
from tests.helpers import reused_node, serve_here
from tests.models import tiny

X = torch.randn(1, 16, 64, generator=torch.Generator().manual_seed(0)).mul(0.05).bfloat16()
HAS_AVX2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
USUAL = {
    "granite": {"residual_multiplier": 0.3, "attention_multiplier": 0.1},
    "granitemoe": {"residual_multiplier": 0.3, "intermediate_size": 64, "num_key_value_heads": 4},
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {},  # its window ends halfway
    "mixtral": {},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {},
}


def saved(folder, kind, layers=1):
    model = tiny.model(kind, **USUAL.get(kind, {}), num_hidden_layers=layers)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * (weight.ndim == 1)  # norms and biases start flat
    model.bfloat16().save_pretrained(folder)
    return str(folder)


def block_of(folder, kind, packing=""):
    return BlockLoader(Checkpoint(saved(folder, kind), packing)).block(0)


@torch.inference_mode()
def decoded(block):
    store, outputs = KVCache(), []
    for start, stop in [(0, 4), *((at, at + 1) for at in range(4, X.shape[1]))]:
        step = store.begin(1, 0, [start], torch.arange(start, stop)[None])
        outputs.append(block.forward_cached(X[:, start:stop], step))
        step.finish()
    return torch.cat(outputs, 1)


@torch.inference_mode()
def assert_decodes_as_its_forward(block):
    expected = block(X).float()
    errors = (decoded(block) - expected).norm(dim=2) / expected.norm(dim=2)
    assert (errors > 0.03).sum() <= 1, errors  # rounding may give one token other experts


@pytest.mark.parametrize(
    ("kind", "packing"), [*((kind, "") for kind in USUAL), ("granitemoe", "int8"), ("granitemoe", "int4")]
)
def test_each_usual_layer_takes_the_short_way_and_keeps_its_identity(tmp_path, kind, packing):
    assert len(USUAL) == len(LAYERS)
    before = identity.examine(block := block_of(tmp_path, kind, packing)).identity
    assert_decodes_as_its_forward(block)
    assert block._session_layer()._token or not HAS_AVX2
    assert identity.examine(block).identity == before


@pytest.mark.parametrize("packing", ["", "int8", "int4"])
def test_a_host_without_a_compiler_decodes_with_torchs_kernels(tmp_path, monkeypatch, packing):
    monkeypatch.setattr(compiled, "library", lambda: None)
    assert_decodes_as_its_forward(block := block_of(tmp_path, "granitemoe", packing))
    assert block._session_layer()._rows and not block._session_layer()._token


@torch.no_grad()
@pytest.mark.parametrize(("max_rows", "turns"), [(256, False), (8, False), (8, True)])
def test_a_prompts_experts_are_transformers_on_any_processor(monkeypatch, max_rows, turns):
    monkeypatch.setattr("experts.models.kernels.matrices._MAX_ROWS", (max_rows,) * 3)
    monkeypatch.setattr("experts.models.kernels.stacks._TURNS", turns)
    stack = tiny.model("mixtral", num_hidden_layers=1).model.layers[0].mlp.experts.bfloat16()
    x, (gates, chosen) = torch.randn(45, 64).bfloat16(), (torch.rand(45, 4) + torch.arange(4) / 4).topk(2)
    y, due = StackForward(stack)(x, chosen, gates), stack(x, chosen, gates)
    assert ((y - due).norm(dim=1) / due.norm(dim=1)).max() < 0.02


def test_a_step_follows_weights_that_have_moved_or_been_replaced(tmp_path):
    assert_decodes_as_its_forward(block := block_of(tmp_path, "granitemoe"))
    block.share_memory()
    for weight in block.parameters():
        weight.data = -weight.data
    assert_decodes_as_its_forward(block)


def test_a_step_follows_weights_that_were_assigned(tmp_path):
    assert_decodes_as_its_forward(block := block_of(tmp_path, "granitemoe"))
    block.load_state_dict({key: -one for key, one in block.state_dict().items()}, assign=True)
    assert_decodes_as_its_forward(block)


def test_a_tokens_bits_are_the_same_whichever_block_plans_its_step(tmp_path, monkeypatch):
    """One that is not compiled has transformers make the masks, and it may be another after a failover."""
    (block := block_of(tmp_path, "mistral"))._session_layer()
    own = decoded(block)
    monkeypatch.setattr(type(block), "_lone_calls", lambda *_: None)
    assert torch.equal(decoded(block), own)


def test_any_bfloat16_block_compiles_before_its_first_step(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(compiled, "library", lambda: asked.append(True))
    monkeypatch.setattr(torch.cuda, "device_count", int)
    assert block_of(tmp_path, "phi3").token_bytes and asked


@pytest.mark.parametrize(("kind", "packing"), [("gpt_oss", ""), ("gpt_oss", "int8"), ("olmoe", "")])
def test_other_layers_have_their_experts_run_by_rows(tmp_path, kind, packing):
    assert_decodes_as_its_forward(block := block_of(tmp_path, kind, packing))
    assert isinstance(block._session_layer()._twin.mlp.experts.forward, StackForward)


@torch.inference_mode()
@pytest.mark.parametrize(
    ("kind", "dtype"), [*((kind, "float32") for kind in USUAL), ("granitemoe", "bfloat16")]
)
def test_rows_of_different_lengths_each_get_the_numbers_of_its_forward(tmp_path, kind, dtype):
    with torch.inference_mode(False):
        block = BlockLoader(Checkpoint(saved(tmp_path, kind)), dtype).block(0)
    x, store, starts = torch.randn(5, 16, 64).mul(0.05).to(block.dtype), KVCache(), [3, 12, 1, 7, 9]
    whole = block(x)
    for row, length in enumerate(starts):
        step = store.begin(5, row, [0], torch.arange(length)[None])
        block.forward_cached(x[row : row + 1, :length], step)
        step.finish()
    for at in torch.tensor(starts) + torch.arange(3)[:, None]:
        step = store.begin(5, 0, at.tolist(), at[:, None])
        y, due = block.forward_cached(x[range(5), at, None], step)[:, 0], whole[range(5), at]
        step.finish()
        errors = ((y - due).norm(dim=1) / due.norm(dim=1)).sort().values
        assert errors[-1] < 1e-5 if dtype == "float32" else errors[-2] < 0.03  # as above
    assert block._session_layer()._rows


@torch.no_grad()
def test_a_lone_row_in_float32_keeps_the_bits_of_transformers(tmp_path):
    local = tiny.load(folder := saved(tmp_path, "llama"), dtype="float32").model
    block, store, cache = BlockLoader(Checkpoint(folder), "float32").block(0), KVCache(), None
    for start, stop in [(0, 4), (4, 5)]:
        step, x = store.begin(1, 0, [start], torch.arange(start, stop)[None]), X[:, start:stop].float()
        y, cache = local(inputs_embeds=x, cache=cache, use_cache=True).to_tuple()
        assert torch.equal(local.norm(block.forward_cached(x, step)), y)
        step.finish()


@torch.no_grad()
@pytest.mark.parametrize("shape", [(96,), (0, 96), (2, 96), (3, 1, 96), (11, 96), (2, 8, 96), (65, 96)])
def test_a_steps_product_in_float32_is_torchs_to_rounding(shape):
    layer, x = StepLinear(96, 40), torch.randn(shape)
    torch.testing.assert_close(y := layer(x), torch.nn.functional.linear(x, layer.weight, layer.bias))
    assert y.is_contiguous()


def test_a_layer_that_transformers_has_changed_runs_as_it_says(tmp_path, monkeypatch):
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))
    assert_decodes_as_its_forward(block := block_of(tmp_path, "llama"))
    assert not (block._session_layer()._token or block._session_layer()._rows)


@pytest.mark.parametrize("key", ["self_attn.v_proj.weight", "block_sparse_moe.experts.down_proj"])
def test_a_step_follows_adapters_and_trained_weights(tmp_path, key):
    assert_decodes_as_its_forward(block := block_of(tmp_path, "granitemoe"))
    *lead, rows, columns = (weight := block.layer.get_parameter(key)).shape
    term = Term(torch.randn(*lead, 8, columns), torch.randn(*lead, rows, 8), 0.05, 0.0, None)
    with HostedAdapter(block, [{f"layer.{key}": [term]}]).applied():
        assert_decodes_as_its_forward(block)
    weight.data.neg_()
    assert_decodes_as_its_forward(block)


@torch.no_grad()
def test_a_packed_weight_that_has_run_can_be_pickled_and_replaced():
    x, (one, other) = X[0, :1], (quantize(torch.randn(64, 64).bfloat16(), "int8") for _ in range(2))
    assert torch.equal(linear(x, one), linear(x, pickle.loads(pickle.dumps(one))))
    one.data = other
    assert torch.equal(linear(x, one), linear(x, other))


@torch.no_grad()
@pytest.mark.parametrize("shape", [(1, 96), (2, 96), (3, 96), (2, 33, 96)])
@pytest.mark.parametrize("widens", [False, True])
def test_a_product_is_the_exact_one_to_rounding_on_any_processor(monkeypatch, shape, widens):
    if widens:
        monkeypatch.setattr("experts.models.kernels.linear._LACKS_ONEDNN", True)
        monkeypatch.setattr(compiled, "library", lambda: None)
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(one).bfloat16() for one in (shape, (6000, 96), (6000,)))  # two pieces
    exact = torch.nn.functional.linear(x.double(), weight.double(), bias.double())
    for layout in (weight, weight.T.contiguous().T):
        torch.testing.assert_close(linear(x, layout, bias), exact.bfloat16(), rtol=0.01, atol=0.04)
    with pytest.raises(RuntimeError, match="same dtype"):
        linear(x, weight.float())


def test_a_lost_server_changes_no_bit_in_bfloat16(tmp_path):
    folder = saved(tmp_path, "granitemoe", layers=2)
    with ExitStack() as stack:
        dht = stack.enter_context(reused_node())
        blocks = dict(CheckpointBlocks(BlockLoader(Checkpoint(folder)), None))
        first = stack.enter_context(serve_here(dht, blocks))
        model = RemoteModelForCausalLM.from_pretrained(folder, dht=dht)
        config = transformers.GenerationConfig(
            min_new_tokens=24, max_new_tokens=24, output_logits=True, return_dict_in_generate=True
        )

        def replace_server(ids, scores):
            if ids.shape[1] == 24:
                stack.enter_context(serve_here(dht, blocks))
                first.close()
            return scores

        calm, failed = (
            torch.cat(model.generate(torch.arange(3, 11)[None], config, logits_processor=own).logits)
            for own in ([], [replace_server])
        )
        assert torch.equal(calm, failed)
