from experts.client.training.membership import PoolState
from experts.wire.messages import Version

AUDITED = Version(1, 5, 5, 5)


def audited(**checksums):
    pool = PoolState(members=set(checksums))
    for key, checksum in checksums.items():
        pool.report(key, {"audit": (AUDITED, checksum)})
    return pool


def linked(**link_s):
    pool = PoolState(members=set(link_s))
    for key, seconds in link_s.items():
        pool.report(key, {"link_s": seconds})
    return pool, dict.fromkeys(link_s, 1000.0)


def test_drift_is_repaired_from_the_majority():
    assert audited(a="odd", b="usual", c="usual").drifted() == {"a"}
    assert audited(a="usual", b="usual").drifted() == set()


def test_of_two_that_differ_one_is_kept():
    assert audited(a="one", b="other").drifted() == {"b"}


def test_an_audit_is_acted_on_once():
    pool = audited(a="odd", b="usual", c="usual")
    assert pool.drifted() and not pool.drifted()


def test_checksums_of_different_steps_are_not_compared():
    pool = audited(a="odd", b="usual", c="usual")
    pool.report("a", {"audit": (Version(1, 6, 6, 6), "odd")})
    assert pool.drifted() == set()
    pool.report("a", {"audit": None})
    assert pool.drifted() == set()


def test_a_slow_link_makes_a_standby_with_a_reason():
    pool, rates = linked(a=0.01, b=0.01, c=2.0)
    pool.choose_standbys(rates, rows=600)
    assert pool.members == {"a", "b"}
    assert pool.standby == {"c": "its link adds 4 s to a commit, and it would save 0.1 s a step"}
    assert pool.candidates(rates, now=0.0) == []


def test_links_that_are_all_slow_or_all_cheap_make_no_standby():
    for pool, rates in (linked(a=2.0, b=2.5, c=3.0), linked(a=0.001, b=0.001, c=0.1)):
        pool.choose_standbys(rates, rows=1)
        assert pool.members == set(rates)


def test_standbys_never_leave_fewer_than_two_members():
    pool, rates = linked(a=0.01, b=1.0, c=10.0, d=100.0)
    pool.choose_standbys(rates, rows=1)
    assert pool.members == {"a", "b"} and set(pool.standby) == {"c", "d"}


def test_a_standby_comes_back_when_a_member_is_lost():
    pool, rates = linked(a=0.01, b=0.01, c=2.0)
    pool.choose_standbys(rates, rows=600)
    pool.members.remove("a")
    assert pool.candidates(["b", "c"], now=0.0) == ["c"] and not pool.standby


def test_a_standby_comes_back_when_steps_grow_or_its_link_recovers():
    pool, rates = linked(a=0.01, b=0.01, c=2.0)
    for link_s, rows in ((2.0, 60_000), (0.01, 600)):
        pool.report("c", {"link_s": 2.0})
        pool.choose_standbys(rates, rows=600)
        assert "c" in pool.standby
        pool.report("c", {"link_s": link_s})
        pool.choose_standbys(rates, rows)
        assert pool.candidates(rates, now=0.0) == ["c"]


def test_a_banned_replica_waits_unless_no_member_is_left():
    pool = PoolState(members={"a"}, banned_until={"b": 30.0})
    assert pool.candidates("ab", now=29.0) == []
    assert pool.candidates("ab", now=30.0) == ["b"]
    pool.members.clear()
    assert pool.candidates("b", now=0.0) == ["b"]


def test_replicas_that_have_gone_are_forgotten():
    pool = PoolState(must_copy={"x"}, standby={"x": "slow"}, banned_until={"x": 1.0}, reports={"x": {}})
    pool.forget_all_but({"a"})
    assert pool == PoolState()
