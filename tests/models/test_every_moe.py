"""Every MoE architecture gives transformers' numbers by its experts."""

import pytest
import torch

from experts import RemoteModelForCausalLM
from experts.models.checkpoint import Checkpoint
from experts.models.expert_loading import CheckpointExperts
from tests.helpers import swarm_in_this_process
from tests.models import tiny

KINDS = """afmoe aria_text axk1 axk2 bailing_hybrid beam cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32
deepseek_v4 dots1 ergo ernie4_5_moe exaone_moe flex_olmo flint gemma4_text glm4_moe glm4_moe_lite glm_moe_dsa
gpt_oss granitemoe granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_moe hy_v3 hy_v4 inkling2_text
inkling_text jamba kimi_linear kolibri1 laguna lara_mini lfm2_moe longcat_flash mellum mimo_v2_flash
minicpm5_moe minimax minimax_m2 minimax_m3_vl_text mixtral nemotron_h olmoe phimoe qwen2_moe qwen3_5_moe_text
qwen3_moe qwen3_next qwen4_moe_text solar_open zaya"""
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


@pytest.mark.parametrize("kind", KINDS.split())
def test_logits_input_gradients_and_greedy_tokens_are_transformers_own(swarm, tmp_path, kind):
    local = tiny.load(folder := save(tiny.model(kind), tmp_path), experts_implementation="eager")
    with swarm.add_server(dict(CheckpointExperts(Checkpoint(folder), None))):
        model = RemoteModelForCausalLM.from_pretrained(folder, dht=swarm.dht)
        assert type(model) is type(local)
        assert not [key for key in model.state_dict() if key.endswith(".experts.down_proj")]
        torch.testing.assert_close(behaviour(model), behaviour(local), rtol=0, atol=1e-4)
