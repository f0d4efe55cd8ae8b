"""How a profile divides the time, on a clock that the test moves."""

from types import SimpleNamespace

import pytest

from balancer.calls.measure import Report, Work
from experts import profile
from experts.client.observe import stopwatch
from experts.client.pool.pool import Booking, Reservation
from experts.errors import Busy, ConnectionLost, UsageError
from experts.wire.frames import Op


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(stopwatch, "time", clock)
    return clock


def reserve(server, uid="ffn.0", rows=8):
    replica = SimpleNamespace(id=server, uid=uid, record=SimpleNamespace(fixed_s=0.0, capacity=1.0))
    return Reservation(None, replica, None, Work(rows))


def depart(*reservations, op=Op.FORWARD, in_turn=()):
    lap = stopwatch.Lap(stopwatch.running, Booking(list(reservations), in_turn), op, {})
    lap.begin()
    return lap


def arrive(lap, queue_s=0.0, compute_s=0.0):
    lap.booking.report = Report(queue_s, compute_s, 0.0)
    lap.end(None)


def test_the_straggler_is_the_bottleneck_although_the_others_add_up_to_more(clock):
    with profile() as p:
        clock.now = 1.0
        laps = [depart(reserve(server)) for server in "abcd"]
        clock.now = 5.0
        for lap in laps[:3]:
            arrive(lap, compute_s=4.0)
        clock.now = 10.0
        arrive(laps[3], queue_s=7.5, compute_s=0.5)
    assert (p.wall_s, p.local_s) == (10.0, 1.0)
    assert p.replicas[3] == ("ffn.0", "d", 8, 0.0, 1.0, 7.5, 0.5, 0.0, 0.0)
    # d bears a quarter of four seconds and all of five, and spent 7.5 of its 9 in the queue.
    assert p.bottleneck == ("queue", pytest.approx(0.5), "d")


def test_a_busy_answer_is_queueing_a_lost_request_is_replay_and_a_heartbeat_is_nothing(clock):
    with profile() as p:
        for seconds, error in [(1.0, Busy()), (4.0, ConnectionLost())]:
            lap = depart(reserve("a"))
            clock.now += seconds
            lap.end(error)
        lap = depart(reserve("b"), op=Op.STATUS)
        clock.now += 2.0
        lap.end(None)
        with stopwatch.timed("commit"):
            clock.now += 3.0
    assert p.replicas == [("ffn.0", "a", 0, 0, 0, 1.0, 0, 4.0, 0), ("", "", 0, 0, 0, 0, 0, 0, 3.0)]
    assert (p.local_s, p.bottleneck) == (2.0, ("replay", 0.4, "a"))


def test_experts_that_share_a_request_share_its_time_and_many_print_as_one_line(clock):
    with profile() as p:
        lap = depart(*(reserve("a", f"moe.{index}", 3 if index == 19 else 1) for index in range(20)))
        clock.now = 22.0
        arrive(lap, compute_s=22.0)
    assert [one.compute_s for one in p.replicas] == pytest.approx([1.0] * 19 + [3.0])
    assert str(p).splitlines()[1:4] == [
        "expert             server  rows  copy  wire  queue    compute  replay  commit",
        "moe.0 and 19 more  a         22  0.00  0.00   0.00  22,000.00    0.00    0.00",
        "Bottleneck: compute, 100% of the time, most of all on server a.",
    ]


def test_blocks_that_run_in_turn_divide_their_requests_time(clock):
    blocks = [reserve("a", f"b.{index}") for index in range(4)]
    with profile() as p:
        lap = depart(blocks[0], op=Op.STEP, in_turn=[block.replica for block in blocks])
        clock.now = 8.0
        arrive(lap, compute_s=8.0)
    assert [(one.rows, one.compute_s) for one in p.replicas] == [(8, 2.0)] * 4


def test_layer_10_is_listed_after_layer_9(clock):
    uids = ["m.9.2", "m.9.10", "m.10.0"]
    with profile() as p:
        arrive(depart(*(reserve("a", uid) for uid in sorted(uids))))
    assert [one.expert for one in p.replicas] == uids


def test_profiles_do_not_nest_and_an_error_closes_one(clock):
    with pytest.raises(UsageError, match="already open"), profile() as outer, profile():
        pass
    assert stopwatch.running is None
    assert outer.bottleneck.stage == "local"
