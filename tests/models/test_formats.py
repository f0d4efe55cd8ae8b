"""Quantized checkpoints load packed, with the numbers of their own libraries."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from experts.errors import UsageError
from experts.models.storage.checkpoint import Checkpoint
from experts.models.storage.loading import empty_model, fill, load, weight_bytes
from experts.packed import PackedWeight
from tests.models import quantized, tiny
from tests.models.quantized import Type

FORMATS = {
    "fp8": quantized.fp8,
    "fp8 with exponents": partial(quantized.fp8, scale_fmt="ue8m0"),
    "fp8 with one scale": partial(quantized.fp8, weight_block_size=None),
    "mxfp4": quantized.mxfp4,
    "int4": quantized.compressed,
    "int4 in bfloat16": partial(quantized.compressed, dtype=torch.bfloat16),
    "int4 with zeros": partial(quantized.compressed, num_bits=4, group_size=32, symmetric=False),
    "int4 by rows": partial(quantized.compressed, num_bits=4, strategy="channel"),
    "compressed fp8": partial(
        quantized.compressed,
        stored="float-quantized",
        type="float",
        strategy="block",
        block_structure=[16, 32],
    ),
    "gguf llama": partial(quantized.ggml, architecture="llama", kinds=(Type.Q5_0, Type.Q8_0, Type.MXFP4)),
    "gguf qwen3moe": quantized.ggml,
    "gguf qwen35moe": partial(quantized.ggml, architecture="qwen35moe"),
}


def loaded(name, quantize=""):
    checkpoint = Checkpoint(name, quantize)
    fill(model := empty_model(checkpoint), checkpoint)
    return model, checkpoint


def packed_names(model):
    return {name for name, weight in model.state_dict().items() if isinstance(weight, PackedWeight)}


def logits_and_gradient(model):
    x = model.get_input_embeddings()(torch.arange(3, 15).view(2, 6)).detach().requires_grad_()
    logits = model(inputs_embeds=x).logits
    return logits, *torch.autograd.grad(logits.square().mean(), x)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_format_stays_packed_and_gives_the_numbers_of_its_library(tmp_path, kind):
    name, plain = FORMATS[kind](tmp_path)
    (model, checkpoint), theirs = loaded(name), plain.state_dict()
    ours, packed = model.state_dict(), packed_names(model)
    projections = {key for key in ours if "_proj" in key and ours[key].ndim > 1 and "bias" not in key}
    assert packed >= {key for key in projections if "experts" in key or kind != "mxfp4"}
    values = {key: one.unpack() if key in packed else one for key, one in ours.items()}
    torch.testing.assert_close(values, theirs, rtol=0, atol=0)
    if model.dtype is torch.float32:
        torch.testing.assert_close(*map(logits_and_gradient, (model, plain)), atol=1e-4, rtol=1e-4)
    for key in [key for key in packed if ours[key].ndim == 3]:
        assert torch.equal(load(model, checkpoint, [key], [3, 1])[key].unpack(), theirs[key][[3, 1]])
    taken = sum(ours[key].nbytes for key in packed)
    assert taken <= weight_bytes(model, checkpoint, packed) <= 1.2 * taken


def test_fp8_blocks_may_be_short_at_the_edges(tmp_path):
    folder = Path(quantized.fp8(tmp_path)[0])
    config, stored = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    config["quantization_config"]["weight_block_size"] = [48, 40]
    key, scales = "model.layers.0.self_attn.q_proj.weight", torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    (folder / "config.json").write_text(json.dumps(config))
    save_file(stored | {f"{key}_scale_inv": scales}, folder / "model.safetensors")
    expected = stored[key].float() * scales.kron(torch.ones(48, 40))[:64, :64]
    assert torch.equal(Checkpoint(str(folder)).tensors[key].read().unpack(), expected)


@pytest.mark.parametrize("model_type", ["qwen2_moe", "gpt_oss", "jamba", "gpt2"])
@pytest.mark.parametrize(("kind", "error"), [("int8", 0.01), ("int4", 0.1)])
def test_quantize_packs_the_layers_but_no_router_norm_or_embedding(tmp_path, model_type, kind, error):
    plain = tiny.model(model_type)
    plain.save_pretrained(tmp_path)
    model, checkpoint = loaded(str(tmp_path), kind)
    packed, ours = packed_names(model), model.state_dict()
    assert {
        key for key in ours if key.endswith(("q_proj.weight", "c_attn.weight", "experts.down_proj"))
    } < packed
    spared = ("router", "gate.weight", "norm", "ln_", "embed", "wte", "head", "bias")
    assert not [key for key in packed if any(word in key for word in spared)]
    assert weight_bytes(model, checkpoint, ours) == sum(one.nbytes for one in ours.values())
    for key, weight in plain.state_dict().items():
        assert (ours[key] - weight).norm() <= error * weight.norm() * (key in packed)
    plain.load_state_dict(ours)
    torch.testing.assert_close(*map(logits_and_gradient, (model, plain)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("way", ["eager", "batched_mm", "grouped_mm", "without torch's grouped_mm"])
def test_transformers_runs_a_stack_of_experts_without_unpacking_it_whole(tmp_path, monkeypatch, way):
    name, plain = quantized.mxfp4(tmp_path)
    model, _ = loaded(name)
    model.set_experts_implementation(way.split()[-1])
    if "without" in way:
        monkeypatch.setattr("transformers.integrations.moe._can_use_grouped_mm", lambda *_: False)
    monkeypatch.delattr(PackedWeight, "unpack")
    torch.testing.assert_close(*map(logits_and_gradient, (model, plain)), atol=1e-4, rtol=1e-4)


def compressed_tensors(stored="pack-quantized", scheme=(), **weights):
    group = {"weights": {"num_bits": 4, "type": "int", **weights}, **dict(scheme)}
    return {"quant_method": "compressed-tensors", "format": stored, "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "gptq"}, "gptq"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        (compressed_tensors("nvfp4-pack-quantized", type="float"), "float4 weights .nvfp4-pack-quantized"),
        (compressed_tensors(num_bits=8), "int8 weights"),
        (compressed_tensors(actorder="group"), "activation order"),
        (compressed_tensors(scheme={"input_activations": {"num_bits": 8}}), "quantized activations"),
        (compressed_tensors() | {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_another_format_is_refused_by_its_name(tmp_path, settings, named):
    tiny.model("llama").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    with pytest.raises(UsageError, match=f"is quantized as .*{named}"):
        Checkpoint(str(tmp_path))


def test_codes_without_their_scales_and_a_second_quantization_are_refused(tmp_path):
    name, _ = quantized.fp8(tmp_path)
    with pytest.raises(UsageError, match="is fp8 already"):
        Checkpoint(name, "int8")
    with pytest.raises(UsageError, match="--quantize int3 is not int8 or int4"):
        Checkpoint(str(tmp_path / "plain"), "int3")
    stored = load_file(file := Path(name, "model.safetensors"))
    del stored["model.layers.1.self_attn.o_proj.weight_scale_inv"]
    save_file(stored, file)
    with pytest.raises(UsageError, match=r"o_proj.weight of the model .* lacks the scales"):
        loaded(name)


def test_a_gguf_file_that_would_give_other_numbers_or_is_broken_is_refused(tmp_path):
    name, _ = quantized.ggml(tmp_path, "llama", extra=["rope_freqs"])
    with pytest.raises(UsageError, match=r"rope_freqs\.weight, which transformers does not read"):
        loaded(name)
    whole = Path(name).read_bytes()
    for length in (0, 100, len(whole) - 100):
        Path(name).write_bytes(whole[:length])
        with pytest.raises(UsageError, match=r"cannot be read|cut short"):
            loaded(name)
    with pytest.raises(UsageError, match="there is no file"):
        Checkpoint(str(tmp_path / "other.gguf"))
