from collections import Counter
from random import Random

import pytest

from balancer.calls.choose import Balancer
from balancer.calls.measure import Devices, Offer, Outcome, Report, Work

RATES = {"slow": 100, "middle": 200, "fast": 400}


class Pool:
    """One caller, one call at a time, on replicas whose true rates a test may change."""

    def __init__(self, rates=RATES, seed=0, devices=None, **offer):
        self.rates, self.now = dict(rates), 0.0
        self.links_s = dict.fromkeys(rates, 0.0)
        self.offers = {key: Offer(rate, **offer) for key, rate in rates.items()}
        self.balancer = Balancer(Random(seed), 2.5, devices)
        self.balancer.update(self.offers, 0.0)

    def serve(self, ticket):
        compute_s = ticket.rows / self.rates[ticket.replica_id]
        self.now += compute_s + self.links_s[ticket.replica_id]
        self.balancer.finish(ticket, Outcome.DONE, self.now, Report(0.0, compute_s, 0.0))
        return ticket.replica_id

    def calls(self, count, rows=1):
        return Counter(self.serve(self.balancer.pick(Work(rows), self.now)) for _ in range(count))

    def parts(self, work):
        return {ticket.replica_id: ticket.rows for ticket in self.balancer.split(work, self.now)}


def warm(*args, **options):
    pool = Pool(*args, **options)
    pool.calls(10)
    return pool


def bare_rows(balancer, sizes):
    rows = Counter()
    for size in sizes:
        ticket = balancer.pick(Work(size), 0.0)
        balancer.finish(ticket, Outcome.DONE, 0.0)
        rows[ticket.replica_id] += size
    return rows


def assert_proportional(rows, tolerance):
    assert [rows[key] / rows.total() for key in RATES] == pytest.approx([1 / 7, 2 / 7, 4 / 7], abs=tolerance)


def test_picks_without_reports_follow_capacity():
    assert_proportional(bare_rows(Pool().balancer, [1, 30, 4] * 300), 0.02)


def test_shares_hold_across_short_lived_clients():
    assert_proportional(sum((bare_rows(Pool(seed=n).balancer, [8]) for n in range(2000)), Counter()), 0.03)


def test_picks_without_reports_do_not_distort_real_calls():
    pool = Pool()
    bare_rows(pool.balancer, [1000] * 500)
    assert pool.calls(20)["fast"] >= 19


def test_a_lone_small_call_prefers_the_fastest():
    assert Pool().calls(1000)["fast"] >= 990


def test_a_distant_replica_gets_large_calls_and_not_small_ones():
    pool = Pool()
    pool.links_s["fast"] = 0.05
    assert pool.calls(100)["middle"] >= 95
    assert pool.calls(10, rows=400) == {"fast": 10}


def test_a_stale_estimate_heals():
    pool = warm()
    pool.rates["fast"] = 40
    assert pool.calls(20)["fast"] == 1
    pool.rates["fast"] = 400
    pool.calls(2000)
    assert pool.calls(100)["fast"] >= 99


def test_a_slowdown_that_is_then_published_counts_once():
    pool = warm({"a": 1000, "b": 50})
    pool.rates["a"] = 100
    pool.calls(10)
    pool.balancer.update({"a": Offer(100), "b": Offer(50)}, pool.now)
    assert pool.calls(10) == {"a": 10}


@pytest.mark.parametrize("capacity", [None, 0])
def test_unknown_capacity_is_learned(capacity):
    pool = Pool({"a": capacity, "b": capacity})
    pool.rates = {"a": 10, "b": 100}
    assert pool.calls(100)["b"] >= 97


def test_a_batch_does_not_look_like_slowness():
    pool = warm()
    for _ in range(10):
        pool.now += 0.16
        ticket = pool.balancer.book("fast", Work(1), pool.now - 0.16)
        pool.balancer.finish(ticket, Outcome.DONE, pool.now, Report(0.0, 0.16, 0.0, share=1 / 64))
    assert pool.calls(5) == {"fast": 5}


def test_a_failed_replica_rests_then_gets_one_probe_then_returns():
    pool = warm()
    balancer = pool.balancer
    for ticket in [balancer.book("fast", Work(1), pool.now) for _ in range(8)]:
        balancer.finish(ticket, Outcome.FAILED, pool.now + 0.001)
    assert "fast" not in pool.calls(20)
    pool.now += 0.5
    tickets = [balancer.pick(Work(1), pool.now) for _ in range(10)]
    assert [pool.serve(ticket) for ticket in tickets].count("fast") == 1
    assert pool.calls(5) == {"fast": 5}


@pytest.mark.parametrize("size", [1, 3, 100])
def test_a_pool_is_never_ejected_whole_but_the_unreachable_are_never_picked(size):
    balancer = Pool({str(at): 100 for at in range(size)}).balancer
    for at in range(size):
        balancer.finish(balancer.book(str(at), Work(1), 0.0), Outcome.CRASHED, 0.0)
    assert balancer.pick(Work(1), 0.0) and len(balancer.split(Work(1000), 0.0)) == 1
    for at in range(size):
        balancer.set_reachable(str(at), False)
    assert balancer.pick(Work(1), 99.0) is None and balancer.split(Work(1000), 99.0) == []


def test_busy_is_stepped_round_and_not_blamed():
    pool = warm()
    pool.balancer.finish(pool.balancer.pick(Work(1), pool.now), Outcome.BUSY, pool.now)
    assert not pool.balancer.resting("fast", pool.now)
    assert pool.calls(1) == {"middle": 1}


def test_a_newcomer_takes_work_at_once_and_starts_slowly():
    pool = warm({"old": 100})
    pool.balancer.update({"old": Offer(100), "new": Offer(100)}, pool.now)
    picks = Counter(pool.balancer.pick(Work(1), pool.now).replica_id for _ in range(40))
    assert 5 <= picks["new"] <= 12


def test_an_owed_backward_counts_until_it_is_cancelled():
    pool = warm()
    ticket = pool.balancer.pick(Work(100, owes_backward=True), pool.now)
    assert pool.serve(ticket) == "fast"
    assert pool.calls(1) == {"middle": 1}
    pool.balancer.cancel_backward(ticket, pool.now)
    assert pool.calls(1) == {"fast": 1}


def test_pools_share_a_device_and_let_go_of_it():
    devices = Devices()
    one, other = warm(devices=devices), warm(devices=devices)
    one.balancer.book("fast", Work(400), other.now)
    assert "fast" not in other.calls(5)
    one.balancer.update({}, 1.0)
    assert len(devices) == 3
    del other
    assert len(devices) == 0


def test_a_large_call_is_split_by_capacity():
    assert warm().parts(Work(700)) == {"slow": 100, "middle": 200, "fast": 400}


def test_a_split_counts_the_backward():
    pool = Pool({"a": 100, "b": 100})
    pool.balancer.update({"a": Offer(100, 100), "b": Offer(100, 20)}, 0.0)
    assert pool.parts(Work(400, owes_backward=True)) == {"a": 300, "b": 100}


def test_a_call_stays_whole_when_splitting_would_not_pay():
    assert len(warm({"a": 1e6, "b": 1e6}).parts(Work(500))) == 1
    saturated = warm(fixed_s=0.002)
    for _ in range(20):
        saturated.balancer.pick(Work(64), saturated.now)
    assert len(saturated.parts(Work(64))) == 1


def test_parts_are_whole_positive_few_and_add_up():
    rng = Random(0)
    for _ in range(100):
        pool = warm({str(at): 10 ** rng.uniform(1, 5) for at in range(rng.choice([1, 2, 5, 40, 200]))})
        for rows in rng.sample([1, 2, 3, 17, 1000, 10**6], 4):
            parts = pool.parts(Work(rows, rows * 4096, owes_backward=rng.random() < 0.5))
            assert sum(parts.values()) == rows and len(parts) <= 32
            assert all(isinstance(count, int) and count > 0 for count in parts.values())


def test_hedges_stay_within_one_call_in_400():
    pool, hedges = warm(), 0
    for _ in range(1000):
        ticket = pool.balancer.pick(Work(1), pool.now)
        assert pool.balancer.hedge_after_s(ticket) >= 0.005
        if (budget := pool.balancer.budget).hedges.allows(budget.served):
            budget.hedges.spend()
            second = pool.balancer.pick(Work(1), pool.now, {ticket.replica_id})
            assert second.replica_id != ticket.replica_id
            pool.balancer.finish(second, Outcome.ABANDONED, pool.now)
            hedges += 1
        pool.serve(ticket)
    assert 2 <= hedges <= 4


def test_a_pool_of_one_never_hedges():
    balancer = warm({"only": 100}).balancer
    assert balancer.hedge_after_s(balancer.pick(Work(1), 1.0)) is None


def test_the_loser_of_a_hedge_is_known_to_be_slow():
    pool = warm()
    ticket = pool.balancer.pick(Work(1), pool.now)
    pool.now += 0.03
    pool.balancer.finish(ticket, Outcome.ABANDONED, pool.now)
    assert pool.calls(1) == {"middle": 1}


def test_an_empty_retry_budget_delays_and_then_refills():
    balancer = Pool().balancer
    delays_s = [balancer.budget.retry_delay_s(0.0) for _ in range(1000)]
    assert delays_s[99] == 0 < delays_s[100] and max(delays_s) <= 2
    assert balancer.budget.retry_delay_s(3.0) == 0


@pytest.mark.parametrize("wild", [0.0, -1.0, 1e-320, 1e308, float("inf"), float("nan")])
def test_wild_published_figures_break_no_pick(wild):
    for field in Offer._fields:
        pool = Pool({str(at): 100 for at in range(20)})
        for offer in (Offer(100, 50)._replace(**{field: wild}), Offer(100, 50)):
            pool.balancer.update(dict.fromkeys(pool.rates, offer), pool.now)
            assert pool.calls(20).total() == 20
            assert sum(pool.parts(Work(1000, owes_backward=True)).values()) == 1000


@pytest.mark.parametrize("report", [Report(0, 1e-320, 0), Report(0, 1e308, 0), Report(0, 1, 0, 1e-320)])
def test_wild_timings_break_no_pick(report):
    pool = Pool({"only": 100})
    for _ in range(500):
        pool.balancer.finish(pool.balancer.pick(Work(1), 0.0), Outcome.DONE, 0.0, report)
    pool.balancer.update(pool.offers, 0.0)
    assert pool.calls(1) == {"only": 1}


def test_a_ticket_outlives_its_replica():
    pool = warm()
    tickets = [pool.balancer.book("fast", Work(rows), pool.now) for rows in (0, 8)]
    pool.balancer.update({"slow": Offer(100)}, pool.now)
    assert [pool.serve(ticket) for ticket in tickets] == ["fast", "fast"]
    assert not pool.balancer.resting("fast", pool.now)
    assert pool.calls(5) == {"slow": 5}
