"""Unchanged peft gives a model with remote weights the same adapter and numbers as a local one."""

import copy
import gc
import weakref

import peft
import pytest
import torch
from safetensors.torch import save_file

from experts import offload_experts
from experts.errors import UsageError
from tests.adapters.swarms import (
    IDS,
    STACKS,
    WAYS,
    adapted,
    adapter_of,
    assert_close,
    local,
    parts,
    remote,
    save,
    train,
)
from tests.helpers import experts_of, reused_node, swarm_in_this_process
from tests.models import tiny
from tests.models.test_packed_servers import rounded

ALL = {"target_modules": "all-linear", "init_lora_weights": False}
each_way = pytest.mark.parametrize(("kind", "split"), WAYS)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    own = {"gpt2": {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}}
    kinds = ("qwen3_moe", "llama", "gpt2")
    return {kind: save(tmp_path_factory.mktemp(kind), kind, **own.get(kind, {})) for kind in kinds}


@pytest.fixture(scope="module")
def swarm(folders):
    served = [parts(folders[kind], split) for kind, split in [*WAYS, ("gpt2", "blocks")]]
    with swarm_in_this_process({uid: one for own in served for uid, one in own.items()}) as swarm:
        yield swarm


@pytest.fixture
def both(swarm, folders):
    return lambda kind, split, **options: (
        remote(swarm, folders[kind], split, **options),
        local(folders[kind]),
    )


def logits(model, **options):
    with torch.no_grad():
        return model(IDS, **options).logits


PATTERNS = {"rank_pattern": {"down_proj": 3}, "alpha_pattern": {"down_proj": 5}, "use_rslora": True}


@pytest.mark.parametrize(
    ("kind", "split", "settings"),
    [
        *((kind, split, {"target_modules": "all-linear"}) for kind, split in WAYS),
        ("qwen3_moe", "experts", {"target_modules": [], "target_parameters": STACKS, **PATTERNS}),
        ("qwen3_moe", "blocks", {"target_modules": ["v_proj"], "target_parameters": STACKS, **PATTERNS}),
        ("llama", "blocks", {"target_modules": ["down_proj"], "layers_to_transform": [1], **PATTERNS}),
        ("llama", "blocks", {"target_modules": ["q_proj"], "modules_to_save": ["norm"]}),
        ("gpt2", "blocks", {"target_modules": "all-linear", "fan_in_fan_out": True, "lora_bias": True}),
    ],
)
def test_an_adapter_begins_trains_and_is_saved_as_the_local_one(both, tmp_path, kind, split, settings):
    model, twin = (adapted(one, **settings) for one in both(kind, split))
    assert_close(adapter_of(model), first := adapter_of(twin), 0)
    assert_close(train(model, 3), trained := train(twin, 3))
    assert not any(torch.equal(first[key], trained[key]) for key in first)
    model.save_pretrained(tmp_path)
    for base in both(kind, split):
        assert_close(logits(peft.PeftModel.from_pretrained(base, tmp_path)), logits(twin))


def test_offloaded_experts_and_thin_models_take_adapters_too(swarm, folders, both):
    offloaded = offload_experts(local(folders["qwen3_moe"]), dht=swarm.dht), local(folders["qwen3_moe"])
    for pair in offloaded, both("llama", "blocks", thin=True):
        assert_close(*(train(adapted(one, **ALL), 2) for one in pair))


@pytest.mark.parametrize("split", ["experts", "blocks"])
def test_an_adapter_that_was_saved_expert_by_expert_loads(both, tmp_path, split):
    peft.LoraConfig(r=2, target_modules=["down_proj"], layers_to_transform=[0]).save_pretrained(tmp_path)
    key = "base_model.model.model.layers.0.mlp.experts.{}.down_proj.lora_{}.weight"
    shapes = {"A": (2, 16), "B": (32, 2)}
    weights = {key.format(at, side): torch.randn(shapes[side]) for at in range(4) for side in shapes}
    save_file(weights, tmp_path / "adapter_model.safetensors")
    model, twin = both("qwen3_moe", split)
    plain = logits(twin)
    model, twin = (peft.PeftModel.from_pretrained(one, tmp_path) for one in (model, twin))
    assert_close(logits(model), logits(twin))
    assert not torch.allclose(logits(model), plain)


def with_two(model, **settings):
    model = adapted(model, **ALL | settings)
    model.add_adapter("other", peft.LoraConfig(r=3, **ALL | settings))
    return model.eval()


@each_way
def test_adapters_are_switched_combined_disabled_and_deleted(both, kind, split):
    def behaviour(model):
        seen = [logits(model)]
        model.set_adapter("other")
        seen += [logits(model), model.generate(IDS, attention_mask=IDS > 0, max_new_tokens=3)]
        with model.disable_adapter():
            seen.append(logits(model))
        model.base_model.set_adapter(["default", "other"])
        seen.append(logits(model))
        model.set_adapter("default")
        model.delete_adapter("other")
        return [*seen, logits(model), logits(model.unload())]

    assert_close(*(behaviour(with_two(one)) for one in both(kind, split)))


@each_way
def test_each_row_of_a_batch_may_have_its_own_adapter(both, kind, split):
    targets = ["q_proj", "down_proj"]  # and no router, which peft's own layer would refuse
    model, twin = (with_two(one, target_modules=targets) for one in both(kind, split))
    names, beams = ["other", "__base__", "default", "other"], {"max_new_tokens": 3, "num_beams": 2}
    found = (
        logits(model, adapter_names=names),
        model.generate(IDS, attention_mask=IDS > 0, adapter_names=names, **beams),
    )
    for row, name in enumerate(names):
        twin.base_model.set_adapter([] if name == "__base__" else name)
        expected = logits(twin), twin.generate(IDS, attention_mask=IDS > 0, **beams)
        assert_close([one[row] for one in found], [one[row] for one in expected])


@each_way
def test_a_merged_model_runs_takes_another_adapter_and_is_saved_as_the_local_one(both, tmp_path, kind, split):
    def behaviour(model):
        model.merge_adapter(["other"])
        seen = [logits(model)]
        model.unmerge_adapter()
        seen.append(logits(model))
        model = adapted(model.merge_and_unload(safe_merge=True), r=1, **ALL)
        train(model, 1)
        model = model.merge_and_unload()
        return model, [*seen, logits(model)]

    (model, seen), (twin, expected) = (behaviour(with_two(one)) for one in both(kind, split))
    assert_close(seen, expected)
    assert not [key for key in model.state_dict() if "lora" in key]
    model.save_pretrained(tmp_path)
    assert_close(local(tmp_path).state_dict(), twin.state_dict())


def test_transformers_own_adapter_methods_reach_the_blocks(both, tmp_path):
    model, twin = both("llama", "blocks")
    adapted(twin, **ALL).save_pretrained(tmp_path)
    model.load_adapter(tmp_path)
    assert_close(logits(model), logits(twin))


@pytest.mark.parametrize("split", ["experts", "blocks"])
def test_packed_weights_are_adapted_and_merged(tmp_path, split):
    tiny.model("qwen3_moe", num_hidden_layers=2, moe_intermediate_size=64).save_pretrained(tmp_path / "base")
    folder = str(tmp_path / "base")
    with swarm_in_this_process(parts(folder, split, "float32", "int4")) as swarm:
        pair = remote(swarm, folder, split), rounded(folder, "int4", split)
        model, twin = (adapted(one, target_modules="all-linear") for one in pair)
        assert_close(train(model, 2), train(twin, 2), 1e-5)
        model.save_pretrained(tmp_path / "adapter")
        assert_close(logits(model := model.merge_and_unload()), logits(twin), 1e-4)
        model.save_pretrained(tmp_path / "merged")
    expected = peft.PeftModel.from_pretrained(tiny.load(folder), tmp_path / "adapter").merge_and_unload()
    assert_close(tiny.load(tmp_path / "merged").state_dict(), expected.state_dict(), 1e-6)


@pytest.mark.parametrize("autocast", [False, True])
def test_blocks_that_are_recomputed_give_the_same_gradients_also_through_their_routers(tmp_path, autocast):
    folder, found = save(tmp_path, "qwen3_moe"), []
    for budget in ({}, {"graph_bytes": 0}):
        with swarm_in_this_process(parts(folder, "blocks", "float32"), node=reused_node, **budget) as swarm:
            model = adapted(remote(swarm, folder, "blocks", remote={"micro_batches": 1}), **ALL)
            with torch.autocast("cpu", enabled=autocast):
                output = model.get_base_model().model(IDS, output_router_logits=True)
            sum(one.sin().sum() for one in (output.last_hidden_state, *output.router_logits)).backward()
            found.append([one.grad for one in model.parameters() if one.requires_grad])
    assert all(grad.any() for grad in found[0])
    assert_close(*found, 0)


@each_way
def test_a_deep_copy_has_an_adapter_of_its_own_and_a_forgotten_model_is_freed(both, kind, split):
    model, twin = (adapted(one, **ALL) for one in both(kind, split))
    before, copied = logits(model), copy.deepcopy(model)
    assert_close(train(copied, 2), train(twin, 2))
    assert_close(logits(model), before)
    pool = weakref.ref(experts_of(copied)[0]._pool)
    del copied
    gc.collect()
    assert pool() is None


def lora(**settings):
    return peft.LoraConfig(**{"target_modules": ["q_proj"], **settings})


@pytest.mark.parametrize(
    ("kind", "split", "config", "words"),
    [
        ("llama", "blocks", lora(use_dora=True), r"use_dora .* model\.layers\.0\.self_attn\.q_proj"),
        ("llama", "blocks", lora(init_lora_weights="pissa"), "'pissa'"),
        ("llama", "blocks", lora(modules_to_save=["up_proj"]), r"modules_to_save.*0\.mlp\.up_proj"),
        ("llama", "blocks", lora(layer_replication=[(0, 2), (1, 2)]), "layer_replication"),
        ("llama", "blocks", peft.IA3Config(), "IA3"),
        ("llama", "blocks", peft.LNTuningConfig(), "LN_TUNING"),
        ("llama", "blocks", peft.AdaLoraConfig(total_step=9), "ADALORA"),
        ("gpt2", "blocks", lora(target_modules=["c_fc"], bias="lora_only"), r"lora_only.*mlp\.c_fc"),
        ("gpt2", "blocks", lora(target_modules=["lm_head"], bias="all"), r'"all".*ln_1\.bias'),
        ("qwen3_moe", "experts", lora(modules_to_save=["mlp"]), r"mlp\.experts\.gate_up_proj"),
        ("qwen3_moe", "experts", lora(target_parameters=STACKS, init_lora_weights="olora"), "'olora'"),
    ],
)
def test_what_cannot_work_is_refused_by_name_and_the_model_can_be_adapted_anew(
    both, kind, split, config, words
):
    model, twin = both(kind, split)
    with pytest.raises(UsageError, match=words):
        adapted(model, config)
    assert all(weight.requires_grad for weight in model.parameters())
    assert_close(*(logits(adapted(one, **ALL)) for one in (model, twin)))


def test_other_methods_still_work_on_the_clients_own_layers(both):
    assert_close(*(train(adapted(one, lora(use_dora=True)), 2) for one in both("qwen3_moe", "experts")))


def test_the_ends_of_a_thin_model_and_servers_that_train_are_refused(both, folders):
    with pytest.raises(UsageError, match="lm_head of a thin model"):
        adapted(both("llama", "blocks", thin=True)[0], target_modules=["lm_head"])
    for kind, split in WAYS[::2]:
        with swarm_in_this_process(parts(folders[kind], split), train="sync") as swarm:
            model = remote(swarm, folders[kind], split)
            with pytest.raises(UsageError, match=r"layers\.0\..* with --train"):
                adapted(model, **ALL)
