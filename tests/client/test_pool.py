"""Pools and routes, fed with records whose servers do not exist. Nothing is dialled."""

from collections import Counter
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from balancer.calls.measure import Estimate, Work
from experts.client.failover import Patience
from experts.client.pool import Pool
from experts.errors import TimedOut
from experts.pipeline.routes import RouteSearch
from experts.wire import frames
from experts.wire.messages import Version
from tests.swarm.helpers import record

WORK = Work(8)


def listing(servers, **fields):
    return [
        record(id=server, **{"protocol": frames.VERSION, "capacity": 10.0, **fields}) for server in servers
    ]


def members(pool):
    return "".join(sorted(replica.id for replica in pool.members()))


@pytest.fixture
def open_pools(dht):
    def open_pools(*blocks):
        pools = [stack.enter_context(closing(Pool(dht, f"b.{at}", 30.0, 2.5))) for at in range(len(blocks))]
        for pool, servers in zip(pools, blocks, strict=True):
            pool.await_alive()  # the DHT's first answer, that there are none, must come before ours
            pool._on_records(listing(servers))
        return pools

    with ExitStack() as stack:
        yield open_pools


def while_a_newcomer_is_read(pool, action):
    def link_to(record):
        del pool._link_to
        action()
        return pool._link_to(record)

    pool._link_to = link_to


@pytest.mark.parametrize("settled", [False, True])
def test_records_are_read_without_the_lock_that_calls_need(open_pools, settled):
    (pool,), locked = open_pools("ab"), []
    pool.settled = settled
    while_a_newcomer_is_read(pool, lambda: locked.append(pool._lock.locked()))
    pool._on_records(listing("bc", capacity=80.0))
    assert (locked, members(pool)) == ([False], "bc")
    assert [quote.rows_s for quote in pool.quotes(WORK, ())[1].values()] == pytest.approx([0.1, 0.1])


def test_members_that_a_trainer_names_during_an_update_stand(open_pools):
    (pool,) = open_pools("ab")
    while_a_newcomer_is_read(pool, lambda: pool.follow(Version(), "a"))
    pool._on_records(listing("abc", capacity=80.0))
    assert members(pool) == "a"
    assert [replica.capacity for replica in pool.published().values()] == [80.0] * 3


def test_a_pool_that_is_closed_during_an_update_stays_empty(open_pools):
    (pool,) = open_pools("a")
    while_a_newcomer_is_read(pool, pool.close)
    pool._on_records(listing("ab"))
    assert not pool.members()


@pytest.mark.parametrize(("settled", "expected"), [(False, "bc"), (True, "a")])
def test_a_new_majority_wins_only_until_a_call_has_succeeded(open_pools, settled, expected):
    (pool,) = open_pools("a")
    pool.settled = settled
    pool._on_records(listing("a") + listing("bc", identity="other"))
    assert members(pool) == expected


def test_a_chain_asks_each_block_at_most_twice_however_many_hops_it_has(open_pools, monkeypatch):
    pools, asked, quotes = open_pools(*"abcdefgh"), Counter(), Pool.quotes
    monkeypatch.setattr(Pool, "quotes", lambda pool, *args: asked.update([pool.uid]) or quotes(pool, *args))
    search = RouteSearch(pools, Patience())
    assert [search.hop(block, 8, WORK).replicas[0].id for block in range(8)] == list("abcdefgh")
    assert max(asked.values()) <= 2


def test_requests_that_planned_alike_spread_over_a_later_spans_servers(open_pools):
    pools = open_pools("a", "bcd", "bcd")
    searches = [RouteSearch(pools, Patience()) for _ in range(3)]
    assert [search.hop(0, 3, WORK).stop for search in searches] == [1] * 3
    bookings = [search.hop(1, 3, WORK).book(pools, WORK) for search in searches]
    assert {booking.replica.id for booking in bookings} == set("bcd")


def test_a_server_that_fails_is_left_out_of_the_new_plan_but_not_out_of_later_ones(open_pools):
    pools = open_pools("ab", "c", "ad")
    pools[2]._on_records(listing("a") + listing("d", capacity=1.0))
    search = RouteSearch(pools, Patience())
    search.hop(0, 3, WORK)
    (failed,) = [replica for replica in pools[0].members() if replica.id == "a"]
    search.note(SimpleNamespace(lease=pools[0].book(failed, WORK), setback=TimedOut("late")))
    assert search.hop(0, 3, WORK).replicas[0].id == "b"
    search.forget()
    assert [search.hop(block, 3, WORK).replicas[0].id for block in (1, 2)] == ["c", "a"]


def test_a_large_pool_reads_only_its_news_until_there_has_been_much(open_pools, monkeypatch):
    names, read, publish = list(map(str, range(400))), [], Estimate.publish
    (pool,) = open_pools(names)
    monkeypatch.setattr(Estimate, "publish", lambda one, *args: read.append(one.id) or publish(one, *args))
    pool._on_records(listing(names[2:]) + listing(["1", "new"], capacity=80.0))
    assert sorted(read) == ["1", "new"]
    quotes = pool.quotes(WORK, set(names[3:]))[1]
    assert {key: one.rows_s for key, one in quotes.items()} == pytest.approx({"1": 0.1, "2": 0.8, "new": 0.1})
    for capacity in (20.0, 30.0):
        read.clear()
        pool._on_records(listing(names[:30], capacity=capacity) + listing(names[30:]))
    assert sorted(read) == sorted(names)
