from random import Random

import pytest

from balancer.calls.choose import Balancer
from balancer.calls.measure import Offer, Outcome, Report, Work
from balancer.calls.retry import Attempts, Budget


def test_an_input_that_kills_three_servers_goes_to_no_more():
    attempts = Attempts(60.0, now=0.0)
    for key in "aabc":
        assert not attempts.lethal
        attempts.note(key, Outcome.CRASHED, 0.0)
    assert attempts.lethal


def test_a_call_returns_to_a_busy_replica_but_not_to_one_that_timed_out():
    attempts = Attempts(60.0, now=0.0)
    attempts.note("busy", Outcome.BUSY, 0.0)
    attempts.note("hung", Outcome.TIMED_OUT, 0.0)
    assert attempts.avoid(0.0) == attempts.avoid(60.0) == {"busy", "hung"}
    assert attempts.avoid(attempts.next_chance(0.0)) == {"hung"}


def test_a_request_is_overdue_at_four_times_its_prediction_and_a_second():
    budget = Budget()
    assert budget.overdue_after_s(0.01) > 5  # the first may load kernels
    budget.served = 1
    assert [budget.overdue_after_s(seconds) for seconds in (0.0, 60.0)] == [1.0, 241.0]


@pytest.mark.parametrize("every", [3, 100, 5000])
def test_long_requests_that_nothing_predicts_are_repeated_for_under_one_percent_of_the_time(every):
    balancer, now, repeated_s = Balancer(Random(0)), 0.0, 0.0
    balancer.update({"a": Offer(100.0), "b": Offer(100.0)}, now)
    for index in range(200_000 if every > 100 else 20_000):
        ticket, seconds = balancer.pick(Work(1), now), 0.01 if index % every else 4.0
        if seconds > balancer.budget.overdue_after_s(balancer.predicted_s(ticket)):
            repeated_s += seconds
        now += seconds
        balancer.finish(ticket, Outcome.DONE, now, Report(0.0, seconds, 0.0))
    assert repeated_s < 0.01 * now
