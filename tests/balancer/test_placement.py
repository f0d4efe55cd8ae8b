"""The planner covers first, moves only for a gain, and never gives up a last replica."""

import itertools
import random

import pytest

from balancer.placement import Verdict, aim, leader, plan, verdict
from balancer.placement.load import Flow, Host, Move, smooth, speeds_and_costs, steady
from balancer.placement.steps import reachable

SIZES = dict.fromkeys("abcdef", 1)


def hosts(budget, sizes=SIZES, **servers):
    return {key: Host(speed, frozenset(experts), sizes, budget) for key, (speed, experts) in servers.items()}


def target_of(**servers):
    return {key: frozenset(experts) for key, experts in servers.items()}


def served(swarm):
    return set().union(*(host.experts for host in swarm.values()))


def run(swarm, demand, rounds, target=None):
    """Servers take turns, and each move is checked. Returns how many experts were loaded."""
    loads, aimed, rng = 0, {}, random.Random(0)
    for _ in range(rounds):
        aimed = target or aim(min(swarm), swarm, demand, aimed, rng)
        for key, host in swarm.items():
            before, (drop, add) = served(swarm), plan(key, swarm, demand, aimed)
            assert {*drop} <= host.experts and {*add} <= host.sizes.keys() - host.experts
            swarm[key] = host._replace(experts=host.experts - {*drop} | {*add})
            assert host.free(swarm[key].experts) >= 0
            assert before <= served(swarm)
            loads += len(add)
    return loads


def test_an_expert_that_nobody_serves_displaces_even_a_hot_replica_of_the_target():
    swarm = hosts(3, me=(1, "abc"), other=(1, "cde"))
    assert plan("me", swarm, {"c": 2.0}, target_of(me="abc", other="cde")) == Move(["c"], ["f"])


@pytest.mark.parametrize(("rate", "loads"), [(1.0, 1), (0.01, 0)])
def test_an_idle_server_trades_a_spare_replica_for_the_hot_expert_unless_all_are_idle(rate, loads):
    swarm = hosts(4, me=(1, "abcd"), other=(1, "cdef"))
    assert run(swarm, {"f": rate}, rounds=3) == loads
    assert ("f" in swarm["me"].experts) == bool(loads)


def test_spare_memory_goes_to_the_most_demand_for_its_capacity():
    swarm = hosts(1, me=(1, ""), slow=(1, "abc"), fast=(10, "def"))
    assert plan("me", swarm, {"a": 0.01, "d": 0.05}, {}).add == ["a"]


def test_an_empty_server_takes_something_even_if_its_target_was_set_for_other_candidates():
    swarm = hosts(1, me=(1, ""), other=(1, "abcdef"))
    assert plan("me", swarm, {}, target_of(me="z")).add


def test_a_fast_server_full_of_cold_last_replicas_is_helped_to_take_the_hot_ones():
    swarm = hosts(4, fast=(10, "abc"), slow=(1, "def"))
    run(swarm, {"d": 1.0, "e": 1.0, "f": 1.0}, rounds=6)
    assert swarm["fast"].experts >= {*"def"}


def test_two_full_servers_exchange_last_replicas_through_a_slot_that_a_third_lends():
    swarm = hosts(2, x=(1, "ab"), y=(1, "cd"), z=(1, "ef")) | {"fixed": Host(1, frozenset("e"))}
    target = target_of(x="ac", y="bd", z="ef")
    assert run(swarm, {}, rounds=6, target=target) == 4
    assert {key: swarm[key].experts for key in target} == target


def test_with_no_spare_slot_no_exchange_is_aimed_at():
    swarm = hosts(3, fast=(10, "abc"), slow=(1, "def"))
    assert not reachable(swarm, target_of(fast="def", slow="abc"), {})
    assert aim("fast", swarm, {"d": 1.0}, {}, random.Random(0)) == target_of(fast="abc", slow="def")


def test_a_target_is_given_up_when_one_of_its_servers_has_gone():
    swarm, last = hosts(4, x=(1, "abcd"), y=(1, "cdef")), target_of(x="ab", y="cd", z="ef")
    assert aim("x", swarm, {}, last, random.Random(0)) == target_of(x="abcd", y="cdef")


def test_a_server_follows_the_lowest_id_that_plans_for_it_and_otherwise_leads():
    targets = {"a": target_of(a="", b=""), "b": target_of(b="", c=""), "d": target_of(d="")}
    assert [leader(key, targets) for key in "abcde"] == [*"aabde"]


@pytest.mark.parametrize("seed", range(15))
def test_no_plan_exceeds_the_budget_or_the_candidates_or_drops_a_last_replica(seed):
    rng, swarm = random.Random(seed), {}
    sizes = {str(expert): rng.randint(1, 4) for expert in range(20)}
    for key in "wxyz":
        own = {expert: sizes[expert] for expert in rng.sample([*sizes], 16)}
        swarm[key] = Host(rng.uniform(1, 8), frozenset(rng.sample([*own], 4)), own, rng.randint(16, 20))
    run(swarm, {expert: rng.paretovariate(1) for expert in sizes}, rounds=5)


@pytest.mark.parametrize(("count", "budget"), [(24, 7), (24, 9), (768, 288)])
def test_unequal_servers_level_out_under_zipf_demand_and_then_stay_put_despite_noise(count, budget):
    rng, sizes = random.Random(0), {str(expert): 1 for expert in range(count)}
    demand = {expert: 3 / (1 + int(expert)) for expert in sizes}
    swarm = hosts(budget, sizes, w=(1, ""), x=(2, ""), y=(4, ""), z=(8, ""))
    run(swarm, {}, rounds=1)
    run(swarm, demand, rounds=12)
    flow = Flow({k: h.speed for k, h in swarm.items()}, {k: h.experts for k, h in swarm.items()}, demand)
    assert flow.shares.keys() == sizes.keys()
    assert sum(demand.values()) / 15 / flow.top() > 0.9
    noisy = {expert: rate * rng.gauss(1, 0.01) for expert, rate in demand.items()}
    assert run(swarm, noisy, rounds=3) == 0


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


def test_speeds_are_averaged_from_their_first_value_and_go_with_their_servers():
    assert steady({"x": 10.0, "gone": 1.0}, {"x": 20.0, "new": 5.0}) == pytest.approx({"x": 13.0, "new": 5.0})
