from collections import Counter
from random import Random

import pytest

from balancer.calls.split import Lane, divide_jointly


def lanes_on(**rates):
    return {server: Lane(0.0, 1 / rate, 0.0) for server, rate in rates.items()}


def totals(plans):
    return sum(map(Counter, plans), Counter())


def test_servers_that_experts_share_finish_together():
    lanes = [lanes_on(a=1000, c=2000)] * 3 + [lanes_on(b=1000, c=2000)] * 3
    rows = totals(divide_jointly([400, 100, 300, 250, 350, 200], lanes, whole=False))
    assert rows == pytest.approx({"a": 400, "b": 400, "c": 800}, rel=0.04)


def test_an_expert_with_a_choice_avoids_the_server_that_others_must_use():
    lanes = [lanes_on(a=1000, b=1000), lanes_on(a=1000), lanes_on(a=1000)]
    assert divide_jointly([1, 1, 1], lanes, whole=False) == [{"b": 1}, {"a": 1}, {"a": 1}]


@pytest.mark.parametrize("whole", [False, True])
def test_every_row_is_placed_once_on_a_replica_of_its_expert(whole):
    rng = Random(0)
    for _ in range(200):
        rows = [rng.randint(1, 300) for _ in range(rng.randint(1, 8))]
        lanes = [
            lanes_on(**{s: rng.uniform(1, 1e4) for s in rng.sample("abcd", rng.randint(0, 4))}) for _ in rows
        ]
        for count, own, plan in zip(rows, lanes, divide_jointly(rows, lanes, whole), strict=True):
            assert sum(plan.values()) == (count if own else 0)
            assert plan.keys() <= own.keys()
            assert all(plan.values())
            assert len(plan) <= 1 or not whole
