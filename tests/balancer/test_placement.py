"""The planner covers first, moves only for a gain, and never gives up a last replica."""

import itertools
import random

import pytest

from balancer.demand import smooth, speeds_and_costs
from balancer.flow import Flow
from balancer.handover import Verdict, verdict
from balancer.placement import Host, Move, plan

SIZES = dict.fromkeys("abcdef", 1)


def hosts(**servers):
    return {key: Host(speed, frozenset(experts)) for key, (speed, experts) in servers.items()}


def take_turns(swarm, demand, sizes, budget, rounds):
    """Returns how many experts were loaded."""
    loads = 0
    for key in [*swarm] * rounds:
        drop, add = plan(key, swarm, demand, sizes, budget)
        swarm[key] = swarm[key]._replace(experts=swarm[key].experts - {*drop} | {*add})
        loads += len(add)
    return loads


def test_an_expert_that_nobody_serves_displaces_even_a_hot_new_replica():
    swarm = hosts(me=(1, "abc"), other=(1, "cde"))
    assert plan("me", swarm, {"c": 2.0}, SIZES, 3, pinned="c") == Move(["c"], ["f"])


def test_an_idle_server_trades_a_spare_replica_for_the_hot_expert_unless_it_is_new():
    swarm, demand = hosts(me=(1, "abcd"), other=(1, "cdef")), {"f": 1.0, "c": 0.1}
    assert plan("me", swarm, demand, SIZES, 4) == Move(["d"], ["f"])
    assert plan("me", swarm, demand, SIZES, 4, pinned="cd") == Move([], [])
    assert plan("me", swarm, {"f": 0.01}, SIZES, 4) == Move([], [])


def test_spare_memory_goes_to_the_most_demand_for_its_capacity():
    swarm = hosts(me=(1, ""), slow=(1, "abc"), fast=(10, "def"))
    assert plan("me", swarm, {"a": 0.01, "d": 0.05}, SIZES, 1).add == ["a"]


def test_a_fast_server_full_of_cold_last_replicas_is_helped_to_take_the_hot_ones():
    swarm, sizes = hosts(fast=(10, "abc"), slow=(1, "def")), dict.fromkeys("abcdef", 1)
    take_turns(swarm, {"d": 1.0, "e": 1.0, "f": 1.0}, sizes, 4, rounds=6)
    assert swarm["fast"].experts >= {*"def"}


@pytest.mark.parametrize("seed", range(30))
def test_no_plan_exceeds_the_budget_or_drops_a_last_replica(seed):
    rng = random.Random(seed)
    sizes = {str(expert): rng.randint(1, 4) for expert in range(20)}
    demand = {expert: rng.paretovariate(1) for expert in sizes}
    swarm = {key: Host(rng.uniform(1, 8), frozenset(rng.sample([*sizes], 4))) for key in "wxyz"}
    for key in [*swarm] * 5:
        before = set().union(*(host.experts for host in swarm.values()))
        drop, add = plan(key, swarm, demand, sizes, 18)
        assert {*drop} <= swarm[key].experts and not {*add} & swarm[key].experts
        swarm[key] = swarm[key]._replace(experts=swarm[key].experts - {*drop} | {*add})
        assert sum(sizes[expert] for expert in swarm[key].experts) <= 18
        assert before <= set().union(*(host.experts for host in swarm.values()))


@pytest.mark.parametrize("count", [24, 768])
def test_unequal_servers_level_out_under_zipf_demand_and_then_stay_put_despite_noise(count):
    rng, budget = random.Random(0), count * 3 // 8
    sizes = {str(expert): 1 for expert in range(count)}
    demand = {expert: 3 / (1 + int(expert)) for expert in sizes}
    swarm = hosts(w=(1, ""), x=(2, ""), y=(4, ""), z=(8, ""))
    take_turns(swarm, {}, sizes, budget, rounds=1)
    take_turns(swarm, demand, sizes, budget, rounds=12)
    flow = Flow({k: h.speed for k, h in swarm.items()}, {k: h.experts for k, h in swarm.items()}, demand)
    assert flow.shares.keys() == sizes.keys()
    assert sum(demand.values()) / 15 / max(map(flow.level, swarm)) > 0.9
    noisy = {expert: rate * rng.gauss(1, 0.01) for expert, rate in demand.items()}
    assert take_turns(swarm, noisy, sizes, budget, rounds=3) == 0


def test_however_three_servers_interleave_their_drops_one_replica_stays():
    for order in set(itertools.permutations("aabbcc")):  # each marks, and later asks
        states = dict.fromkeys("abc", "keeping")
        for me in order:
            if states[me] == "keeping":
                states[me] = "leaving"
                continue
            keeping, leaving = (
                [k for k in states if k != me and states[k] == s] for s in ("keeping", "leaving")
            )
            after = {Verdict.GO: "gone", Verdict.STAY: "keeping", Verdict.ASK_AGAIN: "leaving"}
            states[me] = after[verdict(me, keeping, leaving)]
        assert set(states.values()) != {"gone"}


def test_of_two_that_tie_the_lower_id_stays():
    assert (verdict("a", [], ["b"]), verdict("b", [], ["a"])) == (Verdict.STAY, Verdict.ASK_AGAIN)


def test_a_costly_expert_is_not_mistaken_for_a_slow_server():
    capacities = {("x", "a"): 100, ("x", "b"): 10, ("y", "b"): 20}
    speeds, costs = speeds_and_costs(capacities, "xy")
    assert (speeds["y"] / speeds["x"], costs["b"] / costs["a"]) == pytest.approx((2, 10), rel=0.01)


def test_demand_that_has_ended_is_forgotten():
    demand = smooth({}, {"a": 100.0})
    for _ in range(40):
        demand = smooth(demand, {})
    assert not demand
