"""Tiny models in float64, each served in the ways that it can be, and the local ones to compare with."""

import copy

import peft
import torch

from experts import RemoteModelForCausalLM
from experts.models.blocks.loading import BlockLoader, CheckpointBlocks
from experts.models.mixtures.loading import CheckpointExperts
from experts.models.storage.checkpoint import Checkpoint
from tests.models import tiny

IDS = torch.randint(2, 97, (4, 7), generator=torch.Generator().manual_seed(0))
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
WAYS = [("qwen3_moe", "experts"), ("qwen3_moe", "blocks"), ("llama", "blocks")]


def save(folder, kind, **settings):
    settings = {**(tiny.MOE | tiny.DENSE)[kind], "num_hidden_layers": 2, **settings}
    return tiny.save_with_tokenizer(folder, kind, **settings)


def parts(folder, split, dtype="float64", quantize=""):
    checkpoint = Checkpoint(folder, quantize)
    if split == "experts":
        return dict(CheckpointExperts(checkpoint, None, dtype))
    return dict(CheckpointBlocks(BlockLoader(checkpoint, dtype), None, ends=True))


def local(folder, dtype=torch.float64):
    return tiny.load(folder, dtype=dtype, experts_implementation="eager")  # the others have no float64


def remote(swarm, folder, split, **options):
    return RemoteModelForCausalLM.from_pretrained(folder, dht=swarm.dht, split=split, **options)


def adapted(model, config=None, **settings):
    torch.manual_seed(0)
    return peft.get_peft_model(model, config or peft.LoraConfig(**{"r": 2, **copy.deepcopy(settings)}))


def train(model, steps, between=lambda step: None):
    """`between` comes after each forward. The model's own loss would be in float32."""
    optimizer = torch.optim.SGD([one for one in model.parameters() if one.requires_grad], 0.02, 0.5)
    for step in range(steps):
        ids = IDS.roll(step, 1)
        loss = torch.nn.functional.cross_entropy(model(ids).logits[:, :-1].mT, ids[:, 1:])
        between(step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return adapter_of(model)


def adapter_of(model):
    return {key: one.clone() for key, one in peft.get_peft_model_state_dict(model).items()}


def assert_close(actual, expected, atol=1e-9):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0)
