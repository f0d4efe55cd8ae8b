from dataclasses import dataclass

import pytest

from experts.errors import Busy
from experts.server.schedule.queue import FairQueue, Room


@dataclass(eq=False)
class Entry:
    client: str
    cost_s: float
    queued_at: float = 0.0
    batch_key: object = None
    extra_s: float = 0.0


def filled(*entries):
    queue = FairQueue()
    for entry in entries:
        queue.push(entry)
    return queue


@pytest.mark.parametrize("client", ["same", "another"])
def test_a_small_call_does_not_wait_behind_large_ones(client):
    queue = filled(*(Entry("same", 1.0, at) for at in range(20)))
    queue.pop()
    queue.push(small := Entry(client, 0.01, 21))
    assert queue.pop() == [small]


def test_a_small_call_passes_many_clients_large_ones():
    queue = filled(*(Entry(str(client), 1.0) for client in range(20)))
    queue.pop()
    queue.push(small := Entry("new", 0.01))
    assert queue.pop() == [small]


def test_a_greedy_client_gets_half_the_time_and_no_more():
    queue, spent = filled(*(Entry("greedy", 0.03) for _ in range(500)), Entry("modest", 0.01)), {}
    queue.push(Entry("modest", 0.01))
    for _ in range(400):
        (entry,) = queue.pop()
        spent[entry.client] = spent.get(entry.client, 0) + entry.cost_s
        queue.push(Entry(entry.client, entry.cost_s))
    assert spent["modest"] == pytest.approx(spent["greedy"], rel=0.05)


@pytest.mark.parametrize("client", ["same", "another"])
def test_a_stream_of_small_calls_cannot_starve_a_large_one(client):
    queue, now = filled(large := Entry("same", 0.1)), 0.0
    while now < 10:
        queue.push(Entry(client, 0.01, now))
        if queue.pop() == [large]:
            return
        now += 0.01
    pytest.fail("the large call never ran")


def test_a_batch_takes_equal_keys_up_to_a_bounded_time():
    mates = [Entry(str(at % 3), 0.011, at, "a", 0.01) for at in range(20)]
    queue = filled(*mates, other := Entry("0", 0.02, 30, "b", 0.01))
    batch = queue.pop()
    assert 1 < len(batch) < 10
    while queue:
        batch += (taken := queue.pop())
        assert len({entry.batch_key for entry in taken}) == 1
    assert sorted(map(id, batch)) == sorted(map(id, [*mates, other]))
    assert queue.cost_s == 0


def test_a_batch_looks_past_calls_that_are_too_large_for_it():
    large = [Entry(str(at), 1.0, at, "a", 1.0) for at in range(10)]
    small = [Entry(client, 0.002, 10, "a", 0.001) for client in "xy"]
    assert filled(*large, *small).pop() == small


def test_a_thousand_equal_clients_are_served_in_turn():
    queue = filled(*(Entry(str(client), 0.01, at) for at in range(3) for client in range(1000)))
    assert [int(queue.pop()[0].client) for _ in range(3000)] == [*range(1000)] * 3
    assert not queue


def test_a_full_room_refuses_the_greedy_and_admits_the_modest_within_a_bound():
    room = Room(max_calls=4, max_bytes=1000)
    for _ in range(4):
        room.enter("greedy", 1, always=False)
    with pytest.raises(Busy, match="4 calls"):
        room.enter("greedy", 1, always=False)
    for client in "abcd":
        room.enter(client, 1, always=False)
    with pytest.raises(Busy):
        room.enter("e", 1, always=False)
    room.enter("greedy", 1, always=True)


def test_bytes_are_bounded_but_a_lone_call_may_be_any_size():
    room = Room(max_calls=4, max_bytes=1000)
    room.enter("a", 5000, always=False)
    with pytest.raises(Busy, match="5000 bytes"):
        room.enter("b", 1, always=False)
    room.leave("a", 5000)
    room.enter("b", 1, always=False)
