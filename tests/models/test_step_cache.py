"""Rows of any lengths share a step, and each gets the numbers that it would get alone."""

import copy

import pytest
import torch

from experts.kv_cache import KVCache
from experts.models.blocks.attention import cache_needs, next_logits
from experts.models.blocks.rotary import isolate_rows
from tests.models import tiny

LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
    "original_max_position_embeddings": 8,
}
DYNAMIC_ROPE = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
MODELS = {
    "windows and sinks": ("gpt_oss", {}),
    "linear attention": ("qwen3_next", {}),
    "alibi": ("bloom", {}),
    "longrope": ("llama", {"rope_parameters": LONG_ROPE}),
    "dynamic rope": ("llama", {"rope_parameters": DYNAMIC_ROPE, "max_position_embeddings": 8}),
}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_each_row_gets_its_own_numbers_also_when_a_step_is_made_twice(name):
    kind, settings = MODELS[name]
    model, store = tiny.model(kind, **settings), KVCache()
    alone = [[copy.deepcopy(model), None] for _ in range(3)]
    isolate_rows(model)
    store.arrange([-1] * 3)
    for counts in [(11, 2, 2), (1, 1, 1), (2, 4, 1), None, (1, 1, 1), (3, 3, 3)]:
        if counts is None:
            store.arrange([2, 0, 0])
            alone = [copy.deepcopy(alone[row]) for row in (2, 0, 0)]
            continue
        starts, tokens = list(store.lengths), torch.randint(3, 128, (3, max(counts)))
        offsets = torch.arange(-max(counts), 0) + torch.tensor(counts)[:, None]
        positions = (offsets + torch.tensor(starts)[:, None]).masked_fill(offsets < 0, -1)
        for given in (tokens.flip(0), tokens):
            assert store.can_resume(0, starts)
            step = store.begin(3, 0, starts, positions)
            logits = next_logits(model, step, cache_needs(model.config), input_ids=given)
            step.finish()
        for row, own in enumerate(alone):
            output = own[0](tokens[row : row + 1, -counts[row] :], cache=own[1], use_cache=True)
            own[1] = output.cache
            torch.testing.assert_close(logits[row, 0], output.logits[0, -1], rtol=0, atol=1e-4)
    assert store.can_resume(0, [1, 1, 1]) == (name != "linear attention")
