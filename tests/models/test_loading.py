"""Any part of a folder loads as transformers would load it."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from experts import ExpertsError
from experts.errors import UsageError
from experts.models.storage.checkpoint import Checkpoint
from experts.models.storage.files import DiskFile
from experts.models.storage.loading import empty_model, fill, load
from tests.models import tiny

IDS = torch.randint(3, 97, (2, 7), generator=torch.Generator().manual_seed(0))


def loaded(folder, dtype="auto", **options):
    model = empty_model(checkpoint := Checkpoint(str(folder), **options), dtype)
    fill(model, checkpoint)
    return model


def assert_loads_as_transformers(folder, dtype="auto", **options):
    models = loaded(folder, dtype, **options), tiny.load(folder, dtype=dtype, **options)
    ours, theirs = ({**dict(one.named_parameters()), **dict(one.named_buffers())} for one in models)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def assert_runs_as(model, local):
    torch.testing.assert_close(model(IDS).logits, local(IDS).logits, rtol=0, atol=1e-4)


def edit(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def rewrite(folder, change):
    save_file(change(load_file(path := folder / "model.safetensors")), path, {"format": "pt"})


def stacked(model):
    return [name for name in model.state_dict() if ".experts." in name]


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("gpt2", "auto"), ("diffllama", "auto"), ("deepseek_v3", "bfloat16"), ("gpt_oss", "float16")],
)
def test_weights_buffers_dtypes_and_ties_are_transformers(tmp_path, kind, dtype):
    tiny.model(kind).save_pretrained(tmp_path, max_shard_size="200KB")
    assert_loads_as_transformers(tmp_path, dtype)


@pytest.mark.parametrize(
    ("kind", "original"), [("mixtral", True), ("qwen3_moe", False), ("granitemoe", True), ("gpt_oss", True)]
)
def test_some_experts_are_read_without_the_others(tmp_path, monkeypatch, kind, original):
    (local := tiny.model(kind)).save_pretrained(tmp_path, save_original_format=original)
    model, read, real = empty_model(checkpoint := Checkpoint(str(tmp_path))), [], DiskFile.read_into
    monkeypatch.setattr(DiskFile, "read_into", lambda *args: read.append(len(args[2])) or real(*args))
    weights = load(model, checkpoint, stacked(local), [3, 1])
    due = {name: local.state_dict()[name][[3, 1]] for name in stacked(local)}
    torch.testing.assert_close(weights, due, rtol=0, atol=0)
    assert sum(read) == sum(one.nbytes for one in weights.values()) > 0


@pytest.mark.parametrize("stored", ["another head", "the same head", "only the head"])
def test_a_config_that_says_tied_is_followed_as_far_as_the_files_agree(tmp_path, stored):
    model = tiny.model("llama", tie_word_embeddings=False)
    if stored == "the same head":
        model.lm_head.weight.data.copy_(model.model.embed_tokens.weight)
    model.save_pretrained(tmp_path)
    edit(tmp_path / "config.json", tie_word_embeddings=True)
    if stored == "only the head":
        rewrite(tmp_path, lambda tensors: {key: one for key, one in tensors.items() if "embed" not in key})
    assert_loads_as_transformers(tmp_path)


def test_a_base_models_keys_need_no_prefix(tmp_path):
    tiny.model("llama", tie_word_embeddings=True).model.save_pretrained(tmp_path)
    assert_loads_as_transformers(tmp_path)


def test_the_files_are_those_that_transformers_chooses(tmp_path):
    model, seen = tiny.model("llama"), set()

    def check(**options):
        assert_loads_as_transformers(tmp_path, **options)
        found = Checkpoint(str(tmp_path), **options).fingerprint
        assert found not in seen
        seen.add(found)
        model.model.norm.weight.data += 1

    model.save_pretrained(tmp_path, max_shard_size="100KB")
    index = json.loads((path := tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    shifted = dict(zip(index, reversed(index.values()), strict=True))
    edit(path, weight_map={"gone": index["lm_head.weight"], **shifted})
    check()
    model.save_pretrained(tmp_path / "later")
    shutil.copy(tmp_path / "later" / "model.safetensors", tmp_path)
    check()
    for variant, size in ("one", "1GB"), ("many", "100KB"):
        model.save_pretrained(tmp_path / variant, variant=variant, max_shard_size=size)
        shutil.copytree(tmp_path / variant, tmp_path, dirs_exist_ok=True)
        check(variant=variant)
    save_file(model.state_dict(), tmp_path / "named.safetensors", {"format": "pt"})
    edit(tmp_path / "config.json", transformers_weights="named.safetensors")
    check()


@pytest.mark.parametrize(
    ("kind", "text", "vision"),
    [
        ("gemma3", "gemma3_text", {"image_size": 28, "patch_size": 14}),
        ("mistral3", "mistral", {"head_dim": 8}),
        ("qwen3_5_moe", "qwen3_5_moe_text", {"depth": 1, "num_heads": 2, "out_hidden_size": 64}),
    ],
)
def test_a_multimodal_checkpoint_gives_its_text_model(tmp_path, kind, text, vision):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, text_config=tiny.config(text).to_dict(), vision_config=sizes | vision
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    model = loaded(tmp_path)
    assert model.config.model_type == text
    assert_runs_as(model, transformers.AutoModelForImageTextToText.from_pretrained(tmp_path))


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "has no tensor for model.norm.weight"),
        (lambda tensors: tensors.pop("model.layers.1.block_sparse_moe.experts.1.w1.weight"), "has 3 experts"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}), r"shape \[3\], .* \[64\]"),
    ],
)
def test_a_tensor_that_is_missing_or_misshapen_is_named(tmp_path, change, why):
    tiny.model("mixtral").save_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: (change(tensors), tensors)[1])
    with pytest.raises(ExpertsError, match=why):
        loaded(tmp_path)


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda _: b"", lambda _: b"version https://git"])
def test_a_damaged_file_is_named(tmp_path, damage):
    tiny.model("llama").save_pretrained(tmp_path)
    (path := tmp_path / "model.safetensors").write_bytes(damage(path.read_bytes()))
    with pytest.raises(UsageError, match=r"model\.safetensors .* cut short"):
        Checkpoint(str(tmp_path))


def save_adapter(base, folder, **settings):
    config = peft.LoraConfig(r=2, lora_alpha=3, **settings)
    model = peft.get_peft_model(tiny.load(base), config)
    for weight in model.parameters():
        weight.data += weight.requires_grad * 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder, save_embedding_layers=False)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True, "modules_to_save": ["norm"]}),
        ("gpt2", {"target_modules": ["c_attn", "wte"], "fan_in_fan_out": True, "bias": "all"}),
        ("mixtral", {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_is_applied_and_makes_another_model(tmp_path, kind, settings):
    tiny.model(kind).save_pretrained(base := tmp_path / "base")
    plain = Checkpoint(str(base)).fingerprint
    save_adapter(base, alone := tmp_path / "alone", **settings)
    beside = shutil.copytree(alone, shutil.copytree(base, tmp_path / "beside"), dirs_exist_ok=True)
    for folder in alone, beside:
        assert_runs_as(model := loaded(folder), tiny.load(folder))
    checkpoint = Checkpoint(str(beside))
    assert plain != checkpoint.fingerprint == Checkpoint(str(alone)).fingerprint
    for name, one in load(empty_model(checkpoint), checkpoint, stacked(model), [2]).items():
        torch.testing.assert_close(one, model.state_dict()[name][2:3])


def test_an_adapter_that_cannot_be_merged_is_refused(tmp_path):
    tiny.model("llama").save_pretrained(tmp_path)
    save_adapter(tmp_path, tmp_path, target_modules=["q_proj"], use_dora=True)
    with pytest.raises(UsageError, match=r"Dora.*merge_and_unload"):
        loaded(tmp_path)
