from balancer.calls.measure import Outcome
from balancer.calls.retry import Attempts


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
