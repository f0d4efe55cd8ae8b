import random
from unittest.mock import Mock

import pytest
import torch

from experts.errors import Busy
from experts.kv_cache import KVCache


@pytest.mark.parametrize("seed", range(20))
def test_rows_hold_what_plain_lists_would_through_padding_rewinds_and_reorders(seed):
    rng, grants = random.Random(seed), []
    store, lists = KVCache(lambda seats, slots: grants.append(slots)), []
    for _ in range(60):
        if not lists or rng.random() < 0.3:
            order = [rng.randrange(-1, len(lists)) for _ in range(rng.choice([1, 3, 4, 20]))]
            cuts = [rng.choice([0, 7, 999, 999]) for _ in order]
            store.arrange(order, cuts)
            lists = [
                lists[source][:cut] if source >= 0 else [] for source, cut in zip(order, cuts, strict=True)
            ]
        elif rng.random() < 0.1:
            store.compact({gone := rng.randrange(len(lists))})
            lists[gone] = []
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
            assert stored.tolist() == row + [0] * (len(stored) - len(row))
        assert store.lengths == list(map(len, lists))
        assert store.buffers["values"].numel() == grants[-1]
    store.arrange(range(len(lists)))
    assert grants[-1] <= 2.5 * 2 * sum(len(row) + 32 for row in lists if row)
    everything = store.read("values", slice(None), slice(0, max(store.lengths)))
    assert [stored[: len(row)].tolist() for row, stored in zip(lists, everything, strict=True)] == lists


def test_short_rows_beside_a_long_one_take_only_their_own_room_and_inherit_no_nan():
    store = KVCache()
    store.begin(1, 0, [0], torch.zeros(1, 1000).long()).write("values", torch.full((1, 1000), torch.nan))
    store.lengths = [1000]
    store.arrange([0, *[-1] * 15])
    positions = torch.tensor([[-1, 0], [0, 1], [0, 1]] * 5)
    assert store.begin(16, 1, [0] * 15, positions).extend("values", torch.ones(15, 2)).sum() == 25
    assert len(store.buffers["values"]) < 3000


def test_a_refused_or_interrupted_growth_loses_nothing(monkeypatch):
    def grant(seats, slots):
        if slots > 200:
            raise Busy

    store, values = KVCache(grant), torch.rand(1, 10)
    step = store.begin(1, 0, [0], torch.zeros(1, 10).long())
    for name in "ab":
        step.write(name, values)
    step.finish()
    with pytest.raises(Busy):
        store.begin(1, 0, [5], torch.zeros(1, 300).long())
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(torch, "zeros", Mock(side_effect=[torch.zeros(169), MemoryError]))
        store.begin(1, 0, [10], torch.ones(1, 100).long())
    assert all(torch.equal(store.read(name, slice(1), slice(0, 10)), values) for name in "ab")
