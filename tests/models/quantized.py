"""Tiny quantized checkpoints, written by each format's own tools.

Each function returns the checkpoint's name, and the plain model that its library's unpacking gives.
"""

import json
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.models import tiny

SIZES = {"num_hidden_layers": 2, "moe_intermediate_size": 64, "intermediate_size": 64}
Type = gguf.GGMLQuantizationType


def _rewrite(folder, model, settings, convert):
    """`convert` gives what is stored for a tensor and what that unpacks to, or None to leave it."""
    model.save_pretrained(folder / "plain")
    plain, stored = load_file(folder / "plain" / "model.safetensors"), {}
    for key, tensor in plain.items():
        parts, plain[key] = convert(key, tensor) or ({key: tensor}, tensor)
        stored |= {name: part.contiguous() for name, part in parts.items()}
    save_file(plain, folder / "plain" / "model.safetensors")
    (packed := folder / "packed").mkdir()
    save_file(stored, packed / "model.safetensors")
    config = json.loads((folder / "plain" / "config.json").read_text())
    (packed / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return str(packed), transformers.AutoModelForCausalLM.from_pretrained(folder / "plain")


def fp8(folder, model_type="qwen3_moe", **options):
    settings = transformers.FineGrainedFP8Config(**{"weight_block_size": (16, 32), **options})
    quantizer = SimpleNamespace(quantization_config=settings)

    def convert(key, tensor):
        if key.endswith("_proj.weight"):
            parts = Fp8Quantize(quantizer).convert({key: tensor})
            pair = {"weight": parts[key], "weight_scale_inv": parts[f"{key}_scale_inv"]}
            owner = torch.nn.Sequential(torch.nn.Linear(1, 1))  # says the dtype
            return parts, Fp8Dequantize(quantizer).convert(pair, "0.weight", owner)["0.weight"]

    return _rewrite(folder, tiny.model(model_type, **SIZES), settings.to_dict(), convert)


def mxfp4(folder):
    """OpenAI's writer needs a GPU, so gguf's rounds the values."""

    def convert(key, tensor):
        if key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            blocks = torch.from_numpy(gguf.quantize(tensor.mT.numpy(), Type.MXFP4)).unflatten(-1, (-1, 17))
            codes = torch.cat([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], -1)
            parts = {
                f"{key}_blocks": codes[..., ::2] | codes[..., 1::2] << 4,
                f"{key}_scales": blocks[..., 0],
            }
            values = convert_moe_packed_tensors(*parts.values(), dtype=torch.float32)
            assert (values - tensor).norm() < 0.2 * tensor.norm()
            return parts, values

    model = tiny.model("gpt_oss", num_hidden_layers=2, intermediate_size=96)
    return _rewrite(folder, model, transformers.Mxfp4Config().to_dict(), convert)


def compressed(folder, dtype=torch.float32, stored="pack-quantized", **options):
    library = pytest.importorskip("compressed_tensors.quantization")  # it needs Python 3.11
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    weights = library.QuantizationArgs(**options or {"num_bits": 4, "group_size": 32})
    scheme = library.QuantizationScheme(targets=["Linear"], weights=weights, format=stored)
    compressor = BaseCompressor.get_value_from_registry(stored)

    def convert(key, tensor):
        if key.endswith("_proj.weight"):
            rows, columns = weights.block_structure or (1, weights.group_size or tensor.shape[1])
            groups = tensor.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
            scale, zero = calculate_qparams(groups.amin((1, 3)), groups.amax((1, 3)), weights)
            parts = compressor.compress(
                {"weight": tensor, "weight_scale": scale.to(dtype), "weight_zero_point": zero}, scheme
            )
            values = compressor.decompress(parts, scheme)["weight"].to(dtype)
            return {key.removesuffix("weight") + name: part for name, part in parts.items()}, values

    settings = library.QuantizationConfig(
        config_groups={"group_0": scheme}, format=stored, quantization_status="compressed"
    )
    model = tiny.model("qwen3_moe", **SIZES).to(dtype)
    return _rewrite(folder, model, settings.model_dump(mode="json"), convert)


def ggml(folder, architecture="qwen3moe", kinds=(Type.Q8_0, Type.Q4_0, Type.Q4_1), extra=()):
    """Random weights under llama.cpp's names. Matrices take the `kinds` in turn."""
    writer = gguf.GGUFWriter(folder / "tiny.gguf", architecture)
    hybrid, routed = architecture == "qwen35moe", architecture.endswith("moe")
    numbers = {"context_length": 256, "embedding_length": 64, "block_count": 2, "feed_forward_length": 64}
    numbers |= {"attention.head_count": 4, "attention.head_count_kv": 2, "attention.key_length": 16}
    numbers |= {"rope.dimension_count": 16, "expert_count": 4, "expert_used_count": 2}
    numbers |= {"expert_feed_forward_length": 64, "expert_shared_feed_forward_length": 32}
    numbers |= {"full_attention_interval": 2, "ssm.conv_kernel": 4, "ssm.state_size": 16}
    numbers |= {"ssm.group_count": 2, "ssm.time_step_rank": 4, "ssm.inner_size": 64}
    for name, number in numbers.items():
        writer.add_uint32(f"{architecture}.{name}", number)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e4)
    writer.add_rope_dimension_sections([4, 2, 2, 0])
    letters = [*map(chr, range(33, 127)), "Ġ", "hi", "<end>"]  # in a byte-level vocabulary, Ġ is a space
    writer.add_token_list(letters + [f"t{index}" for index in range(len(letters), 128)])
    writer.add_token_types(
        [gguf.TokenType.CONTROL if at == 96 else gguf.TokenType.NORMAL for at in range(128)]
    )
    writer.add_token_merges(["h i"])
    writer.add_tokenizer_model("gpt2")
    writer.add_eos_token_id(96)
    writer.add_chat_template("{% for m in messages %}{{ m.content }}<end>{% endfor %}")
    attention = {
        "attn_q": (64 + 64 * hybrid, 64),
        "attn_k": (32, 64),
        "attn_v": (32, 64),
        "attn_output": (64, 64),
    }
    attention |= {"attn_q_norm": (16,), "attn_k_norm": (16,)} if routed else {}
    linear = {"attn_qkv": (128, 64), "attn_gate": (64, 64), "ssm_alpha": (4, 64), "ssm_beta": (4, 64)}
    linear |= {"ssm_conv1d": (128, 4), "ssm_norm": (16,), "ssm_out": (64, 64)}
    inner = 768 if architecture == "qwen3moe" else 64  # transformers does not read that one's
    rest = {"attn_norm": (64,), "post_attention_norm" if hybrid else "ffn_norm": (64,)}
    if routed:
        rest |= {"ffn_gate_inp": (4, 64), "ffn_down_exps": (4, 64, inner)}
        rest |= {"ffn_gate_exps": (4, inner, 64), "ffn_up_exps": (4, inner, 64)}
    else:
        rest |= {"ffn_gate": (64, 64), "ffn_up": (64, 64), "ffn_down": (64, 64)}
    if hybrid:
        rest |= {"ffn_gate_shexp": (32, 64), "ffn_up_shexp": (32, 64), "ffn_down_shexp": (64, 32)}
        rest |= {"ffn_gate_inp_shexp": (64,)}
    shapes = {"token_embd": (128, 64), "output_norm": (64,), **dict.fromkeys(extra, (8,))}
    for layer, mixer in enumerate([linear if hybrid else attention, attention]):
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in (mixer | rest).items()}
    random = np.random.default_rng(0)
    for index, (name, shape) in enumerate(shapes.items()):
        values = random.normal("norm" in name, 0.1, shape).astype(np.float32)
        kind = (
            kinds[(index - ("up_exps" in name)) % len(kinds)] if min(shape) >= 4 and shape[-1] >= 32 else None
        )
        kind = kind if kind and len(shape) > 1 and "gate_inp" not in name else Type.F32
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, kind), raw_dtype=kind)
    for name in ("blk.0.ssm_a", "blk.0.ssm_dt.bias") * hybrid:
        writer.add_tensor(name, -random.uniform(0.5, 2, 4).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    options = {"gguf_file": "tiny.gguf", "quantization_config": transformers.GgufConfig(dequantize=True)}
    return str(folder / "tiny.gguf"), transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
