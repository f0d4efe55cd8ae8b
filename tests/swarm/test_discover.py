import dataclasses
import gc
import logging
import math
import os
import signal
import threading
import time
import weakref

import pytest

from experts.errors import SwarmError
from experts.swarm.node import lookup
from experts.swarm.node.channel import DhtChannel
from experts.swarm.node.dht import addresses
from experts.swarm.records import announce, layout, prefix_of
from experts.swarm.records.discover import Directory
from experts.swarm.upstream import DHT
from tests.swarm.helpers import Watcher, eventually, record


@pytest.fixture
def short_lives(monkeypatch):
    monkeypatch.setattr(announce, "TTL_S", 1.5)
    monkeypatch.setattr(announce, "REFRESH_S", 0.2)


def put(dht, values, lifetime_s=60.0):
    """Write values for `ffn.` by server id, as any member of the swarm can."""
    expires = time.time() + lifetime_s
    writes = [
        lookup.Write(layout.prefix_key(dht.namespace, "ffn."), *item, expires) for item in values.items()
    ]
    writes.append(lookup.Write(layout.index_key(dht.namespace), "ffn.", b"", expires))
    DhtChannel.of(dht).call(lookup.write, 20, writes=writes)


def directory_threads():
    return [thread for thread in threading.enumerate() if thread.name == "experts-directory"]


def test_a_watch_follows_a_replica_from_arrival_to_withdrawal(nodes):
    server = nodes.full()
    client, stranger = nodes.client(server), nodes.client(server, namespace="other")
    watcher = Watcher(client)
    assert watcher.sees()
    records = [record(), record("ffn.1"), record("head")]
    announcer = nodes.announce(server, records)
    assert watcher.sees("a")
    assert Directory.of(client).pools() == {r.uid: [r] for r in records}
    assert Directory.of(stranger).pools() == {}

    records[:] = [record(capacity=5.0)]
    announcer.nudge()
    assert eventually(lambda: Directory.of(client).pools() == {"ffn.0": records})
    assert eventually(lambda: watcher.pools[-1] == records)
    announcer.close()
    assert Directory.of(client).pools() == {}
    assert watcher.sees()
    assert watcher.pools == [[], [record()], records, []]


def test_a_newcomer_is_seen_among_killed_and_frozen_nodes_and_the_withdrawn_stay_away(nodes):
    entry = nodes.full()
    killed, frozen, healthy = (nodes.full(entry) for _ in range(3))
    watcher = Watcher(nodes.client(entry))
    leaver = nodes.announce(healthy, [record(id="leaver")])
    assert watcher.sees("leaver")
    os.killpg(killed.pid, signal.SIGKILL)
    with nodes.frozen(frozen):  # it keeps the leaver's record, and misses the tombstone
        leaver.close()
        nodes.announce(nodes.full(entry), [record(id="newcomer")])
        assert watcher.sees("newcomer")
    seen = len(watcher.pools)
    for dht in (frozen, nodes.client(frozen)):
        assert [r.id for r in Directory.of(dht).pools()["ffn.0"]] == ["newcomer"]
    assert len(watcher.pools) == seen


def test_a_killed_server_expires_and_a_live_one_does_not(nodes, short_lives):
    entry = nodes.full()
    doomed = nodes.full(entry)
    nodes.announce(entry, [record(id="a")])
    nodes.announce(doomed, [record(id="b")])
    watcher = Watcher(entry)
    assert watcher.sees("a", "b")
    os.killpg(doomed.pid, signal.SIGKILL)
    assert watcher.sees("a")


def test_records_stay_while_the_swarm_is_unreachable_and_the_client_finds_its_way_back(nodes, short_lives):
    server = nodes.full()
    client = nodes.client(server)
    nodes.announce(server, [record()])
    watcher = Watcher(client)
    assert watcher.sees("a")
    with nodes.frozen(server), pytest.raises(SwarmError, match="no peer answered"):
        Directory.of(client).pools(timeout_s=3.5)  # long enough for hivemind to drop the peer
    assert watcher.pools == [[record()]]
    nodes.announce(server, [record(id="b")])
    assert watcher.sees("a", "b", timeout_s=20)
    client.shutdown()
    assert not directory_threads()
    assert watcher.sees("a", "b")
    assert Watcher(client).sees("a", "b")
    with pytest.raises(SwarmError, match="shut down"):
        Directory.of(client).pools()


def test_a_lookup_that_misses_a_record_or_finds_an_older_copy_changes_nothing(nodes, monkeypatch):
    dht = nodes.full()
    key, soon = layout.prefix_key(dht.namespace, "ffn."), time.time() + 60
    alive, buried = (
        lookup.StoredValue(layout.encode([record()]), soon),
        lookup.StoredValue(layout.encode([]), soon + 1),
    )
    script = [{"a": alive, "b": buried}, {}, {"b": alive}, {}]
    monkeypatch.setattr(DhtChannel.of(dht), "call", lambda *_, **__: {key: script.pop(0) if script else {}})
    watcher = Watcher(dht)
    assert eventually(lambda: not script)
    assert watcher.pools == [[record()]]


def test_bad_records_are_ignored_with_one_warning_each(nodes, caplog):
    dht = nodes.full()
    bad = {"junk": b"\xc1", "nan": layout.encode([record(capacity=math.nan)])}
    put(dht, {"good": layout.encode([record()]), **bad})
    dht.store(layout.prefix_key(dht.namespace, "ffn."), {"a": 1}, time.time() + 60, subkey="dict")
    with caplog.at_level(logging.WARNING, "experts"):
        assert Watcher(dht).sees("good")
        assert len(Directory.of(dht).pools()["ffn.0"]) == 1
    assert len(caplog.records) == 3


def test_a_pool_of_a_thousand_and_768_experts_on_four_servers_are_read_whole(nodes):
    entry = nodes.full()
    client = nodes.client(entry)
    put(entry, {f"{i:04}": layout.encode([record(capacity=i + 1.0)]) for i in range(1000)})
    uids = [f"layers.{layer}.experts.{index}" for layer in range(24) for index in range(32)]
    for server in range(4):
        nodes.announce(entry, [record(uid, f"s{server}") for uid in uids[server::4]])
    watchers = [Watcher(client, uid, 30) for uid in uids]
    assert all(watcher.sees(f"s{i % 4}") for i, watcher in enumerate(watchers))
    assert len(directory_threads()) == 1
    pools = Directory.of(client).pools(timeout_s=20)
    assert list(pools) == ["ffn.0", *sorted(uids, key=prefix_of)]
    assert len(pools["ffn.0"]) == 1000


def test_hurrying_looks_again_but_not_at_every_call(nodes, monkeypatch):
    dht, lookups = nodes.full(), []
    monkeypatch.setattr(DhtChannel.of(dht), "call", lambda *_, **__: lookups.append(time.monotonic()) or {})
    monkeypatch.setattr("experts.swarm.records.discover.MAX_PERIOD_S", 60.0)
    watcher = Watcher(dht, period_s=60)
    began = time.monotonic()
    assert eventually(lambda: Directory.of(dht).hurry() or len(lookups) == 4)
    assert lookups[-1] - began >= 0.6
    assert watcher.pools == [[]]


def test_the_thread_runs_only_while_something_is_watched(nodes):
    dht = nodes.full()
    failing = Directory.of(dht).watch("ffn.0", lambda _: 1 / 0, 30)
    watcher = Watcher(dht)
    assert watcher.sees()
    failing.close()
    del watcher
    assert eventually(lambda: not directory_threads())
    assert Watcher(dht).sees()


def test_an_announcer_survives_a_round_that_raises(nodes, short_lives):
    dht, rounds = nodes.full(), [[record()], None]
    later = dataclasses.replace(record(), state="draining")
    announcer = announce.Announcer(dht, lambda: list(rounds.pop(0) if rounds else [later]))
    announcer.start()
    assert eventually(lambda: Directory.of(dht).pools() == {"ffn.0": [later]})
    announcer.close()


def test_a_users_own_dht_works_and_is_not_kept_alive(nodes):
    entry = nodes.full(namespace="")
    own = DHT(addresses(entry), start=True, nat_port_map=False)
    try:
        assert addresses(own) == [str(address) for address in own.get_visible_maddrs()]
        nodes.announce(own, [record()])
        watcher = Watcher(own)
        assert watcher.sees("a")
        assert Directory.of(entry).pools() == {"ffn.0": [record()]}
        assert "a" in own.get(layout.prefix_key("", "ffn."), latest=True).value
    finally:
        own.shutdown()
    reference = weakref.ref(own)
    del own
    assert eventually(lambda: gc.collect() is not None and reference() is None)
    assert eventually(lambda: not directory_threads())
