"""Pools and routes, fed with records whose servers do not exist. Nothing is dialled."""

from collections import Counter
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from balancer.calls.measure import Estimate, Work
from experts.client.call.retry import Timeouts
from experts.client.pool.pool import Booking, Pool
from experts.errors import TimedOut
from experts.pipeline.routes import RouteFinder
from experts.wire import frames
from experts.wire.messages import Version
from tests.swarm.helpers import record

WORK = Work(8)


def listing(servers, **fields):
    return [
        record(id=server, **{"protocol": frames.VERSION, "capacity": 10.0, **fields}) for server in servers
    ]


def members(pool):
    return "".join(sorted(pool.membership.members))


@pytest.fixture
def open_pools(dht):
    def open_pools(*blocks):
        pools = [stack.enter_context(closing(Pool(dht, f"b.{at}", 30.0, 2.5))) for at in range(len(blocks))]
        for pool, servers in zip(pools, blocks, strict=True):
            pool.membership.await_alive()  # the DHT's first answer, an empty one, must come first
            pool.membership._on_records(listing(servers))
        return pools

    with ExitStack() as stack:
        yield open_pools


def while_a_newcomer_is_read(pool, action):
    def link_to(record):
        del pool.membership._link_to
        action()
        return pool.membership._link_to(record)

    pool.membership._link_to = link_to


@pytest.mark.parametrize("settled", [False, True])
def test_records_are_read_without_the_lock_that_calls_need(open_pools, settled):
    (pool,), locked = open_pools("ab"), []
    pool.membership.settled = settled
    while_a_newcomer_is_read(pool, lambda: locked.append(pool.membership._lock.locked()))
    pool.membership._on_records(listing("bc", capacity=80.0))
    assert (locked, members(pool)) == ([False], "bc")
    assert [quote.rows_s for quote in pool.quotes(WORK, ())[1].values()] == pytest.approx([0.1, 0.1])


def test_members_that_a_trainer_names_during_an_update_stand(open_pools):
    (pool,) = open_pools("ab")
    while_a_newcomer_is_read(pool, lambda: pool.membership.follow(Version(), "a"))
    pool.membership._on_records(listing("abc", capacity=80.0))
    assert members(pool) == "a"
    assert [replica.capacity for replica in pool.membership.published.values()] == [80.0] * 3


def test_a_replica_that_was_down_is_used_at_its_new_address(open_pools):
    (pool,) = open_pools("a")
    former = pool.membership.members["a"]
    for _ in range(2):  # a call to the former address may fail before or after the news
        with pool.membership._lock:
            pool.membership.set_down(former)
        pool.membership._on_records(listing("a", address=("127.0.0.1", 4001)))
        assert list(pool.quotes(WORK, ())[1]) == ["a"]


def test_a_pool_that_is_closed_during_an_update_stays_empty(open_pools):
    (pool,) = open_pools("a")
    while_a_newcomer_is_read(pool, pool.close)
    pool.membership._on_records(listing("ab"))
    assert not members(pool)


@pytest.mark.parametrize(("settled", "expected"), [(False, "bc"), (True, "a")])
def test_a_new_majority_wins_only_until_a_call_has_succeeded(open_pools, settled, expected):
    (pool,) = open_pools("a")
    pool.membership.settled = settled
    pool.membership._on_records(listing("a") + listing("bc", identity="other"))
    assert members(pool) == expected


def test_a_chain_asks_each_block_at_most_twice_however_many_hops_it_has(open_pools, monkeypatch):
    pools, asked, quotes = open_pools(*"abcdefgh"), Counter(), Pool.quotes
    monkeypatch.setattr(Pool, "quotes", lambda pool, *args: asked.update([pool.uid]) or quotes(pool, *args))
    search = RouteFinder(pools, Timeouts())
    assert [search.next_span(block, 8, WORK).replicas[0].id for block in range(8)] == list("abcdefgh")
    assert max(asked.values()) <= 2


def test_requests_that_planned_alike_spread_over_a_later_spans_servers(open_pools):
    pools = open_pools("a", "bcd", "bcd")
    searches = [RouteFinder(pools, Timeouts()) for _ in range(3)]
    assert [search.next_span(0, 3, WORK).stop for search in searches] == [1] * 3
    bookings = [search.next_span(1, 3, WORK).book(pools, WORK) for search in searches]
    assert {booking.replicas[0].id for booking in bookings} == set("bcd")


def test_a_server_that_fails_is_left_out_of_the_new_plan_but_not_out_of_later_ones(open_pools):
    pools = open_pools("ab", "c", "ad")
    pools[2].membership._on_records(listing("a") + listing("d", capacity=1.0))
    search = RouteFinder(pools, Timeouts())
    search.next_span(0, 3, WORK)
    failed = pools[0].membership.members["a"]
    booking = Booking([pools[0].reserve(failed, WORK)])
    search.note_failure(
        SimpleNamespace(booking=booking, replica=failed, failure=TimedOut("late"), crashed=set())
    )
    assert search.next_span(0, 3, WORK).replicas[0].id == "b"
    search.note_progress()
    assert [search.next_span(block, 3, WORK).replicas[0].id for block in (1, 2)] == ["c", "a"]


def test_a_large_pool_reads_only_its_news_until_there_has_been_much(open_pools, monkeypatch):
    names, read, publish = list(map(str, range(400))), [], Estimate.publish
    (pool,) = open_pools(names)
    monkeypatch.setattr(Estimate, "publish", lambda one, *args: read.append(one.id) or publish(one, *args))
    pool.membership._on_records(listing(names[2:]) + listing(["1", "new"], capacity=80.0))
    assert sorted(read) == ["1", "new"]
    quotes = pool.quotes(WORK, set(names[3:]))[1]
    assert {key: one.rows_s for key, one in quotes.items()} == pytest.approx({"1": 0.1, "2": 0.8, "new": 0.1})
    for capacity in (20.0, 30.0):
        read.clear()
        pool.membership._on_records(listing(names[:30], capacity=capacity) + listing(names[30:]))
    assert sorted(read) == sorted(names)
