import random

import pytest
import torch

from experts.kv_cache import KVCache


@pytest.mark.parametrize("seed", range(20))
def test_rows_hold_what_plain_lists_would_through_padding_rewinds_and_reorders(seed):
    rng, grants = random.Random(seed), []
    store, lists = KVCache(lambda rows, length: grants.append(rows * length)), []
    for _ in range(60):
        if not lists or rng.random() < 0.3:
            order = [rng.randrange(-1, len(lists)) for _ in range(rng.choice([1, 3, 4, 20]))]
            store.arrange(order)
            lists = [list(lists[source]) if source >= 0 else [] for source in order]
        first = rng.randrange(len(lists))
        own = lists[first : first + rng.randint(1, 4)]
        for row in own:
            del row[rng.choice([len(row)] * 4 + [0, len(row) // 2]) :]
        values = torch.tensor([[rng.random() for _ in range(40)] for _ in own])[:, : rng.choice([1, 2, 40])]
        real = values > rng.choice([-1, 0.4])
        step = store.begin(len(lists), first, list(map(len, own)), real.long() - 1)
        past = step.extend("values", values)
        step.finish()
        for row, new, kept, stored in zip(own, values, real, past, strict=True):
            row += new[kept].tolist()
            assert stored[: len(row)].tolist() == row
        assert store.lengths == list(map(len, lists))
        assert store.buffers["values"].numel() == grants[-1] <= 4 * len(lists) * (max(store.lengths) + 33)


def test_a_new_row_does_not_inherit_a_nan():
    store = KVCache()
    store.begin(1, 0, [0], torch.zeros(1, 3).long()).extend("values", torch.full((1, 3), torch.nan))
    store.arrange([-1])
    assert store.buffers["values"].isfinite().all()
