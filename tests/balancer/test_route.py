import itertools
import random

import pytest

from balancer.calls.choose import Balancer
from balancer.calls.measure import Devices, Offer, Outcome, Quote, Report, Work
from balancer.route import HOP_S, Plan, Span, count_micro_batches, fastest_route, mean_step, weakest_span


def cost_s(servers, quotes):
    hops = [not at or servers[at - 1] != server for at, server in enumerate(servers)]
    own = [offers[server] for offers, server in zip(quotes, servers, strict=True)]
    return sum(q.fixed_s + q.rows_s + hop * (HOP_S + q.hop_s) for q, hop in zip(own, hops, strict=True))


@pytest.mark.parametrize("seed", range(40))
def test_no_route_is_faster_than_the_one_chosen(seed):
    rng = random.Random(seed)
    links = {server: rng.random() for server in "abcd"}
    quotes = [
        {
            server: Quote(links[server], rng.random(), rng.random())
            for server in rng.sample("abcd", rng.randint(1, 3))
        }
        for _ in range(6)
    ]
    chosen = [span.server for span in fastest_route(quotes) for _ in range(span.start, span.stop)]
    assert cost_s(chosen, quotes) == pytest.approx(min(cost_s(s, quotes) for s in itertools.product(*quotes)))


IDLE, BUSY = Quote(0.001, 0.0, 0.01), Quote(1.0, 0.0, 0.01)


def test_a_hop_avoids_a_server_that_has_got_busy_or_gone_and_takes_the_others_boundaries():
    plan = Plan([dict.fromkeys(servers, IDLE) for servers in ("a", "bc", "bc", "bd")])
    assert plan.span(1) == plan.hop(1, {"b": IDLE, "c": IDLE}) == Span("b", 1, 4)
    assert plan.hop(1, {"b": BUSY, "c": IDLE}) == plan.hop(1, {"c": BUSY}) == Span("c", 1, 3)


def test_a_plan_is_given_up_only_for_want_of_an_idle_server_that_it_knows():
    plan = Plan([{"a": IDLE}])
    assert plan.hop(0, {"a": IDLE, "new": IDLE}) == plan.hop(0, {"a": BUSY}) == Span("a", 0, 1)
    assert plan.hop(0, {"a": BUSY, "new": IDLE}) is plan.hop(0, {"new": IDLE}) is plan.hop(0, {}) is None


@pytest.mark.parametrize(
    ("servers", "fixed_s", "least", "most"), [("abc", 0.0, 16, 32), ("abc", 1.0, 1, 1), ("aaa", 0.0, 1, 1)]
)
def test_a_batch_is_cut_only_as_far_as_it_pays(servers, fixed_s, least, most):
    route = [Span(server, at, at + 1) for at, server in enumerate(servers)]
    quotes = [{server: Quote(0.0, fixed_s, 0.5)} for server in servers]
    assert least <= count_micro_batches(route, quotes, 64) <= most
    assert count_micro_batches(route, quotes, 2) <= 2


def test_servers_that_each_need_all_of_one_hosts_cores_get_whole_batches():
    route, quotes = [Span("a", 0, 1), Span("b", 1, 2)], [{server: Quote(0.0, 0.02, 0.08)} for server in "ab"]
    assert count_micro_batches(route, quotes, 16, [{"a": 1.0}, {"b": 1.0}]) > 1
    assert count_micro_batches(route, quotes, 16, [{"a": 0.9, "b": 0.9}]) == 1
    assert count_micro_batches(route, quotes, 16, [{"a": 0.7, "b": 0.7}]) == 1
    assert count_micro_batches(route, quotes, 16, [{"a": 0.5, "b": 0.5}]) > 1


def test_gradients_that_each_micro_batch_returns_whole_make_them_fewer():
    route, quotes = [Span("a", 0, 1), Span("b", 1, 2)], [{key: Quote(0.0, 0.0, 0.1, 1e-8)} for key in "ab"]
    counts = [count_micro_batches(route, quotes, 64, (), [nbytes] * 2) for nbytes in (0, 10**6, 10**8)]
    assert counts[0] > counts[1] > counts[2] == 1


def test_newcomers_cover_the_gaps_first_and_then_help_the_weakest():
    assert weakest_span([0, 0, 0, 0], [1] * 4, 3) == range(3)
    assert weakest_span([5, 0, 5, 9, 0, 0], [1] * 6, 3) == range(3)
    assert weakest_span([9, 2, 1, 3, 9], [1] * 5, 2) == range(1, 3)
    assert weakest_span([0, 0, 0, 0], [3, 1, 1, 1], 3) == range(1)
    assert not weakest_span([0], [4], 3)
    assert weakest_span([1, 1], [1, 1], 5) == range(2)


def chain(offers, blocks=4, seed=0):
    rng, devices = random.Random(seed), Devices()
    balancers = [Balancer(rng, devices=devices) for _ in range(blocks)]
    for balancer in balancers:
        balancer.update(offers, 0.0)
    return balancers


CROWD = {str(at): Offer(100.0) for at in range(300)}


def test_a_large_chain_quotes_a_few_servers_and_the_same_for_every_block():
    quotes = [balancer.quotes(Work(8), 0.0) for balancer in chain(CROWD)]
    assert all(len(own) == 32 and own.keys() == quotes[0].keys() for own in quotes)
    assert chain(CROWD, seed=1)[0].quotes(Work(8), 0.0).keys() != quotes[0].keys()


def test_a_large_chain_finds_a_far_faster_server_and_the_last_usable_one():
    (balancer,) = chain(CROWD | {"fast": Offer(10_000.0)}, blocks=1)
    assert "fast" in balancer.quotes(Work(8), 0.0)
    assert all(list(balancer.quotes(Work(8), 0.0, key.__eq__)) == [key] for key in CROWD)


def test_one_client_can_keep_every_server_of_a_large_chain_busy():
    balancers, used = chain(CROWD, blocks=2), set()
    for _ in CROWD:
        (span,) = fastest_route([balancer.quotes(Work(8), 0.0) for balancer in balancers])
        used.add(span.server)
        for balancer in balancers:
            balancer.book(span.server, Work(8), 0.0)
    assert used == CROWD.keys()


def near_and_far(far_capacity, load=0.0):
    (balancer,) = chain({"near": Offer(100.0, load=load), "far": Offer(far_capacity)}, blocks=1)
    balancer.device("far").observe_distance(0.03)
    return balancer


def server_for(balancer, work, now):
    return fastest_route([balancer.quotes(work, now)] * 2)[0].server


def test_a_session_is_routed_for_its_decoding_and_not_for_its_prompt():
    balancer, prompt = near_and_far(110.0), Work(500)
    assert server_for(balancer, prompt, 0.0) == "far"
    assert server_for(balancer, mean_step(prompt, 500), 0.0) == "near"


@pytest.mark.parametrize(("backlog_s", "expected"), [(0.0, "near"), (0.01, "far")])
def test_only_the_load_of_other_clients_sends_a_session_far_away(backlog_s, expected):
    balancer = near_and_far(100.0, load=0.9)
    balancer.finish(balancer.book("near", Work(1), 0.0), Outcome.DONE, 0.01, Report(0.0, 0.01, backlog_s))
    assert server_for(balancer, Work(1), 0.02) == expected


def test_a_distance_is_never_forgotten_until_a_ping_shows_another():
    balancer = near_and_far(200.0)
    for now in range(10, 1000, 10):
        balancer.update({"near": Offer(100.0), "far": Offer(200.0)}, now)
    assert server_for(balancer, Work(1), 1000) == "near"
    balancer.device("far").observe_distance(0.0)
    assert server_for(balancer, Work(1), 1000) == "far"


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("capacity", "distance_s"), [(100.0, 0.0), (1000.0, 0.03)])
def test_small_split_calls_lose_little_to_a_slow_or_distant_replica(capacity, distance_s, seed):
    capacities, now = {"near": 1000.0, "extra": capacity}, 0.0
    (balancer,) = chain({key: Offer(rate) for key, rate in capacities.items()}, 1, seed)
    balancer.device("extra").observe_distance(distance_s)
    for calls in range(1, 1000):
        (ticket,) = balancer.split(Work(2), now)
        compute_s = 2 / capacities[ticket.replica_id]
        now += compute_s + distance_s * (ticket.replica_id == "extra")
        balancer.finish(ticket, Outcome.DONE, now, Report(0.0, compute_s, 0.0))
        assert now < 1.02 * calls * 0.002
