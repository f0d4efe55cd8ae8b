"""Every MoE architecture gives transformers' numbers by its experts."""

from types import SimpleNamespace

import pytest
import torch
import transformers

from experts import RemoteModelForCausalLM, offload_experts
from experts.errors import NoReplicaError, UsageError
from experts.gateway.adapter import ServedAdapters
from experts.gateway.decoders import decoder_for
from experts.models.mixtures.loading import CheckpointExperts, why_not_by_experts
from experts.models.storage.checkpoint import Checkpoint
from tests.helpers import swarm_in_this_process
from tests.models import tiny

KINDS = """afmoe aria_text axk1 axk2 bailing_hybrid beam cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32
deepseek_v4 dots1 ergo ernie4_5_moe exaone_moe flex_olmo flint gemma4_text glm4_moe glm4_moe_lite glm_moe_dsa
gpt_oss granitemoe granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_moe hy_v3 hy_v4 inkling2_text
inkling_text jamba kimi_linear kolibri1 laguna lara_mini lfm2_moe longcat_flash mellum mimo_v2_flash
minicpm5_moe minimax minimax_m2 minimax_m3_vl_text mixtral nemotron_h olmoe phimoe qwen2_moe qwen3_5_moe_text
qwen3_moe qwen3_next qwen4_moe_text solar_open zaya"""
SETTINGS = {
    "longcat_flash": {"num_layers": 2, "zero_expert_num": 2},
    "nemotron_h": {
        "mamba_num_heads": 8,
        "mamba_head_dim": 8,
        "ssm_state_size": 8,
        "chunk_size": 8,
        "moe_latent_size": 32,
        "moe_shared_expert_intermediate_size": 24,
    },
}
IDS = torch.randint(3, 128, (2, 11), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(11) >= torch.tensor([[0], [3]])).long()


@pytest.fixture(scope="module")
def swarm():
    with swarm_in_this_process() as swarm:
        yield swarm


def save(model, folder):
    """Biases and norms start as zeros and ones, which would hide their loss."""
    for name, weight in model.named_parameters():
        if ".experts." in name and weight.ndim < 3:
            weight.data += torch.randn_like(weight) * 0.2
    model.save_pretrained(folder)
    return str(folder)


def behaviour(model):
    embedded = []
    hook = model.get_input_embeddings().register_forward_hook(lambda *call: embedded.append(call[-1]))
    logits = model(IDS, attention_mask=MASK, use_cache=False).logits[MASK.bool()]
    hook.remove()
    (grad,) = torch.autograd.grad(logits.square().mean(1).sum(), embedded[0])
    tokens = model.generate(IDS, attention_mask=MASK, max_new_tokens=3, do_sample=False)
    return logits, grad / grad.abs().max(), grad.norm().log(), tokens


@torch.inference_mode()
def assert_the_gateway_decodes_as(model, local):
    """Rows of unequal lengths join, are read in parts, pass the window and change places."""
    decoder, texts = decoder_for(model, ServedAdapters(model, {})), IDS.tolist()
    whole = local(IDS, use_cache=False).logits
    decoder.arrange([-1, -1])
    got = [decoder.step(0, [texts[0][:3], texts[1][:6]])]
    for part in [texts[1][6:10]] if decoder.reads_in_parts else [[token] for token in texts[1][6:10]]:
        got[1:] = [decoder.step(1, [part])]
    decoder.arrange([1, 0])
    got.append(decoder.step(0, [texts[1][10:], texts[0][3:4]]))
    torch.testing.assert_close(torch.cat(got), whole[[0, 1, 1, 1, 0], [2, 5, 9, 10, 3]], rtol=0, atol=1e-4)


def assert_runs_as(model, local):
    torch.testing.assert_close(behaviour(model), behaviour(local), rtol=0, atol=1e-4)


def parts(folder, indices=None):
    return dict(CheckpointExperts(Checkpoint(folder), indices))


@pytest.mark.parametrize("kind", KINDS.split())
def test_logits_input_gradients_and_greedy_tokens_are_transformers_own(swarm, tmp_path, kind):
    folder = save(tiny.model(kind, **SETTINGS.get(kind, {})), tmp_path)
    local = tiny.load(folder, experts_implementation="eager")
    with swarm.add_server(parts(folder)):
        model = RemoteModelForCausalLM.from_pretrained(folder, dht=swarm.dht)
        assert type(model) is type(local)
        assert not [key for key in model.state_dict() if key.endswith(".experts.down_proj")]
        assert_runs_as(model, local)
        assert_the_gateway_decodes_as(model, local)


def multimodal(kind):
    if kind == "gemma4":
        text = tiny.config("gemma4_text")
        config = transformers.AutoConfig.for_model(kind, text_config=text.to_dict())
    else:
        vision = {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 64,
        }
        text = tiny.config(f"{kind}_text")
        config = transformers.AutoConfig.for_model(kind, text_config=text.to_dict(), vision_config=vision)
    return transformers.AutoModelForImageTextToText.from_config(config)


@pytest.mark.parametrize("kind", ["gemma4", "qwen3_5_moe", "qwen3_vl_moe"])
def test_a_multimodal_checkpoint_gives_its_text_model_or_has_its_experts_offloaded(swarm, tmp_path, kind):
    folder = save(multimodal(kind), tmp_path)
    local, whole = (transformers.AutoModelForImageTextToText.from_pretrained(folder) for _ in range(2))
    assert why_not_by_experts(local.config) is None
    with swarm.add_server(parts(folder)):
        assert_runs_as(model := RemoteModelForCausalLM.from_pretrained(folder, dht=swarm.dht), local)
        assert_the_gateway_decodes_as(model, local)
        assert_runs_as(offload_experts(whole, dht=swarm.dht), local)


@pytest.mark.parametrize("kind", ["gpt_oss", "ergo"])
def test_biases_and_norms_train_and_are_saved_as_the_local_models(swarm, tmp_path, kind):
    local = tiny.load(folder := save(tiny.model(kind, num_hidden_layers=2), tmp_path / "base"))
    with swarm.add_server(parts(folder), train="sync"):
        model = RemoteModelForCausalLM.from_pretrained(folder, dht=swarm.dht)
        assert list(dict(model.named_parameters())) == list(dict(local.named_parameters()))
        for one in (model, local):
            optimizer = torch.optim.SGD(one.parameters(), 0.1)
            one(IDS, labels=IDS).loss.backward()
            optimizer.step()
        model.save_pretrained(tmp_path / "tuned")
        torch.testing.assert_close(tiny.load(tmp_path / "tuned").state_dict(), local.state_dict())
        model.load_state_dict((first := tiny.load(folder)).state_dict())
        assert_runs_as(model, first)


def test_a_norm_after_frozen_experts_is_the_clients_to_change_cast_and_save(swarm, tmp_path):
    folder = save(tiny.model("ergo", num_hidden_layers=2), tmp_path / "base")
    with swarm.add_server(parts(folder)):
        model, local = offload_experts(tiny.load(folder), dht=swarm.dht), tiny.load(folder)
        for one in (model, local):
            one.model.layers[1].mlp.experts.post_expert_norm.weight.data *= 2
        assert_runs_as(model, local)
        model.save_pretrained(tmp_path / "saved")
        torch.testing.assert_close(tiny.load(tmp_path / "saved").state_dict(), local.state_dict())
        assert {weight.dtype for weight in model.double().parameters()} == {torch.float64}


def test_a_setting_of_the_gate_counts_as_the_weights_do(swarm, tmp_path):
    folder = save(tiny.model("deepseek_v4", num_hidden_layers=1, swiglu_limit=7.0), tmp_path)
    with swarm.add_server(parts(folder)):
        with pytest.raises(UsageError, match=r"swiglu_limit is 0.5, but .* with 7.0"):
            RemoteModelForCausalLM.from_pretrained(folder, dht=swarm.dht, swiglu_limit=0.5)
        with pytest.raises(NoReplicaError, match="whose expert is not the one in this model"):
            offload_experts(tiny.load(folder, swiglu_limit=0.5), dht=swarm.dht)


def test_experts_that_depart_from_the_interface_are_refused_with_the_reason(swarm, tmp_path, monkeypatch):
    folder = save(model := tiny.model("mixtral"), tmp_path)
    stack = model.model.layers[0].mlp.experts
    forward = type(stack).forward.__wrapped__
    with monkeypatch.context() as patch:
        patch.setattr(type(stack), "forward", lambda *given: forward(*given) * 1.01)
        assert "does not compute what the interface says" in why_not_by_experts(model.config)
        with pytest.raises(UsageError, match=r"mixtral cannot .*experts does not compute what the interface"):
            parts(folder)
    stack.scale = torch.nn.Parameter(torch.ones(4))
    with pytest.raises(UsageError, match="differs from the interface's weights in scale"):
        offload_experts(model, dht=swarm.dht)
    assert "no layer of this model uses" in why_not_by_experts(tiny.config("jetmoe"))


@pytest.mark.parametrize("kind", ["gemma4_text", "deepseek_v4"])
def test_the_gateway_refuses_a_tuned_prompt_where_layers_need_the_tokens(kind):
    with pytest.raises(UsageError, match="takes no tuned prompt"):
        decoder_for(tiny.model(kind, num_hidden_layers=2), SimpleNamespace(virtual=torch.zeros(2, 64)))
