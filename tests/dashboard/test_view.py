"""From records and pings to what is shown. No sockets: time and verdicts are given."""

import io
import json

import pytest
from rich.console import Console

from experts.dashboard import prometheus
from experts.dashboard import snapshot as snapshots
from experts.dashboard.snapshot import Hang, History, Leaving, union
from experts.dashboard.terminal import render
from experts.dashboard.view import view_of
from tests.dashboard.swarms import listing
from tests.swarm.helpers import record


def view(*records, **faults):
    return view_of(History().update(listing(*records), faults, 0.0))


def text(shown, width=80):
    console = Console(file=io.StringIO(), width=width)
    console.print(render(shown, width))
    return console.file.getvalue()


def states(snapshot, uid="ffn.0"):
    return [status.state for status in snapshot.pools[uid]]


def test_work_is_shared_among_the_listed_and_capacity_among_those_that_serve():
    (group,) = view(
        record(id="a", capacity=300.0, demand=10.0),
        record(id="b", capacity=100.0, demand=30.0),
        record(id="c", capacity=900.0, state="joining"),
        record(id="d", capacity=900.0),
        record(id="e"),
        d="refused",
    ).groups
    assert [(one.state, one.work_share, one.capacity_share) for one in group.spans[0].replicas] == [
        ("serving", 0.25, 0.75),
        ("serving", 0.75, 0.25),
        ("joining", 0, None),
        ("unreachable", 0, None),
        ("serving", 0, None),
    ]


@pytest.mark.parametrize("unit", ["rows", "tokens"])
def test_a_server_that_would_slow_decoding_is_named_with_the_reason(unit):
    capacities = {"near": 500.0, "alike": 300.0, "slow": 50.0, "far": 500.0, "needed": 50.0}
    records = [
        record(f"ffn.{i}", key, capacity=c, unit=unit) for key, c in capacities.items() for i in range(8)
    ]
    records.append(record("ffn.8", "needed", capacity=50.0, unit=unit))
    snapshot = History().update(listing(*records), {}, 0.0, "", {"near": 0.0, "far": 0.03})
    reasons = {one.record.id: one.slows.rpartition(": ")[2] for one in snapshot.pools["ffn.0"] if one.slows}
    assert reasons == {"slow": "it is 10 times slower", "far": "it is 30 ms farther away"}
    assert text(view_of(snapshot), 240).count("keep up: it is 30 ms farther away") == 1


def test_a_server_that_stops_answering_is_gone_unless_it_stays_listed():
    seen, pools = History(), listing(record())
    assert states(seen.update(pools, {"a": ""}, 0)) == ["serving"]
    assert states(seen.update(pools, {"a": "refused"}, 1)) == ["gone"]
    assert states(seen.update(pools, {"a": "refused"}, snapshots.LEFTOVER_S + 1)) == ["unreachable"]
    assert states(seen.update(pools, {"a": ""}, snapshots.LEFTOVER_S + 2)) == ["serving"]


def test_a_hung_server_and_a_replica_that_is_left_out_do_not_count_as_serving():
    seen, pools = History(), listing(record(id="a"), record(id="b", state="left out", note="it gave NaN"))
    seen.update(pools, {"a": "", "b": ""}, 0)
    snapshot = seen.update(pools, {"a": Hang("it is 9 s late"), "b": ""}, 1)
    assert text(view_of(snapshot)).splitlines()[:4] == [
        "Servers: 1 up, 1 hung. Experts served: 0 of 1.",
        "Nobody serves ffn.0",
        "a is hung: it is 9 s late",
        "b is left out: it gave NaN",
    ]
    assert set(prometheus.metrics(snapshot).decode().splitlines()) >= {
        'experts_swarm_replicas{expert="ffn.0"} 0.0',
        'experts_swarm_hung{server="a"} 1.0',
        'experts_swarm_hung{server="b"} 0.0',
        'experts_swarm_left_out{expert="ffn.0",server="a"} 0.0',
        'experts_swarm_left_out{expert="ffn.0",server="b"} 1.0',
    }


def test_a_pool_that_vanished_is_missed_long_after_its_replica_is_forgotten():
    seen = History()
    seen.update(listing(record(capacity=5.0)), {"a": ""}, 0)
    assert states(seen.update({}, {}, 1)) == ["gone"]
    later = seen.update({}, {}, snapshots.GONE_S + 1)
    assert (later.loads, view_of(later).groups[0].unserved) == ({}, ["ffn.0"])
    samples = [line for line in prometheus.metrics(later).decode().splitlines() if line[0] != "#"]
    assert samples == ['experts_swarm_replicas{expert="ffn.0"} 0.0']
    assert seen.update({}, {}, snapshots.UNSERVED_S + 1).pools == {}


def samples(snapshot):
    return set(prometheus.metrics(snapshot).decode().splitlines())


def test_a_server_that_the_dht_has_lost_serves_for_as_long_as_it_answers():
    seen = History()
    seen.update(listing(record(), record("ffn.1"), record("ffn.2", "b")), {"a": "", "b": ""}, 0)
    seen.update(listing(record(), record("ffn.2", "b")), {"a": "", "b": ""}, 1)
    assert seen.servers().keys() == {"a", "b"}
    split = seen.update({}, {"a": "", "b": Leaving("it is shutting down")}, 2)
    assert [states(split, f"ffn.{i}") for i in range(3)] == [["unlisted"], ["gone"], ["gone"]]
    later = seen.update({}, {"a": ""}, 400)
    assert samples(later) >= {
        'experts_swarm_replicas{expert="ffn.0"} 1.0',
        'experts_swarm_unlisted{server="a"} 1.0',
    }
    assert "a is unlisted: it answers" in text(view_of(later))
    assert states(seen.update({}, {"a": "refused"}, 401)) == ["gone"]
    assert states(seen.update({}, {"a": ""}, 402)) == ["unlisted"]
    assert states(seen.update({}, {"a": "refused"}, 402 + snapshots.GONE_S)) == []


def test_no_load_is_sampled_from_old_records_or_for_time_that_was_missed():
    seen, pools = History(), listing(record(load=0.5))
    seen.update(pools, {"a": ""}, 0)
    seen.update(pools, {"a": ""}, 2, age_s=snapshots.STALE_S + 1)
    failed = seen.update(pools, {"a": ""}, 4, "no peer answered", age_s=7)
    assert "These records are 7 s old: no peer answered" in text(view_of(failed))
    assert seen.update(pools, {"a": ""}, 10).loads == {"a": (0.5, None, None, None, None, 0.5)}


def test_layers_and_experts_that_were_never_seen_are_unserved_in_prometheus_too():
    seen, model = History(), {"model_size": 2, "model_layers": (1, 3)}  # the other layers are dense
    snapshot = seen.update(listing(record("moe.1.0", **model)), {}, 0)
    assert view_of(snapshot).groups[0].unserved == ["moe.1.1", "moe.3.0:2"]
    assert {line for line in samples(snapshot) if line.startswith("experts_swarm_replicas")} == {
        f'experts_swarm_replicas{{expert="moe.{name}"}} {float(name == "1.0")}'
        for name in ("1.0", "1.1", "3.0", "3.1")
    }
    assert view_of(seen.update({}, {}, 3600)).groups[0].unserved == ["moe.*.0:2"]
    assert view_of(seen.update({}, {}, snapshots.UNSERVED_S + 1)).groups == []


def test_an_absurd_model_size_is_ignored_and_hides_no_other():
    snapshot = History().update(listing(record(model_size=1 << 60), record("llm.0", model_size=2)), {}, 0)
    assert snapshot.sizes == {"llm.": 2}


def test_prometheus_counts_replicas_of_one_identity_and_gets_the_memory_that_is_told():
    pools = listing(record(memory_bytes=8, memory_used_bytes=6), record(id="b", identity="other"))
    found = samples(History().update(pools, {}, 0))
    assert 'experts_swarm_replicas{expert="ffn.0"} 1.0' in found
    assert {line for line in found if line.startswith("experts_swarm_memory")} == {
        'experts_swarm_memory_bytes{server="a"} 8.0',
        'experts_swarm_memory_used_bytes{server="a"} 6.0',
    }


def test_one_lookup_that_misses_a_record_does_not_drop_it():
    older, newer = listing(record(id="a"), record(id="b"), record("ffn.1")), listing(record(id="b", load=1))
    assert union(older, newer) == listing(record(id="a"), record(id="b", load=1), record("ffn.1"))


def test_history_and_what_is_remembered_are_bounded(monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_REMEMBERED", 3)
    seen = History()
    for tick in range(2 * snapshots.HISTORY):
        pools = listing(record(load=tick / 1000), record(f"x.{tick}", f"s{tick}"))
        snapshot = seen.update(pools, {}, tick * snapshots.SAMPLE_S)
    assert snapshot.loads["a"] == tuple(
        tick / 1000 for tick in range(snapshots.HISTORY, 2 * snapshots.HISTORY)
    )
    assert snapshot.pools.keys() == {"ffn.0", "x.296", "x.297", "x.298", "x.299"}
    assert len(snapshot.loads) == 5


def test_80_blocks_are_a_few_spans_and_their_gaps_are_named():
    held = {"a": range(2, 40), "b": range(30, 60), "c": range(64, 80)}
    (group,) = view(*(record(f"llm.{i}", key) for key, blocks in held.items() for i in blocks)).groups
    assert (group.served, group.total, group.unserved) == (74, 80, ["llm.0:2", "llm.60:64"])
    assert [span.name for span in group.spans] == ["llm.2:30", "llm.30:40", "llm.40:60", "llm.64:80"]


def test_768_experts_fit_one_screen_of_a_terminal():
    records = [record(f"moe.{layer}.{i}", f"s{i // 8}") for layer in range(24) for i in range(32)]
    shown = view(*records, s1="refused")
    (group,) = shown.groups
    assert (group.name, group.total, group.unserved) == ("moe.*.", 768, ["moe.*.8:16"])
    lines = text(shown).splitlines()
    assert len(lines) <= 24
    assert "replicas 11111111-- ------1111 1111111111 11  moe.0. to moe.23." in lines
    assert [line.split()[:4] for line in lines if "moe.*.8:16 " in line] == [
        ["moe.*.8:16", "s1", "127.0.0.1", "unreachable"]
    ]


def test_odd_names_and_huge_numbers_cost_little_and_stay_json():
    uids = ["ffn.999999999", "ffn.07", "ffn." + "9" * 5000, "ffn.", "ffn.0"]
    huge = {"demand": 1e308, "capacity": 1e308, "load": 1e308}
    shown = view(*(record(uid, key, **huge) for uid in uids for key in "ab"))
    (group,) = shown.groups
    assert (group.served, group.unserved, len(group.strips[0].cells)) == (5, ["ffn.1:999999999"], 6)
    assert json.dumps(shown, default=vars, allow_nan=False)
    assert "100%" in text(shown, 200)


def test_replicas_that_differ_in_identity_are_pointed_out():
    assert "differ in identity" in text(view(record(id="a"), record(id="b", identity="0" * 64)))
    assert "differ in identity" not in text(view(record(id="a"), record(id="b")))


@pytest.mark.parametrize("field", ["uid", "id", "hostname", "note", "unit", "device", "train", "state"])
def test_markup_and_escapes_reach_the_terminal_as_text(field):
    printed = text(view(record(**{field: "[/b]\x1b[2J.0"})), 200)
    assert "[/b]?[2J." in printed
    assert "\x1b" not in printed


def test_targets_are_the_servers_with_a_metrics_port_and_an_address():
    pools = listing(
        record("ffn.0", "new", metrics_port=9000, hostname="one", started=2.0),
        record("ffn.1", "new", metrics_port=9000, hostname="one", started=2.0),
        record(id="old", metrics_port=9000, hostname="one", started=1.0),
        record(id="six", metrics_port=9001, hostname="two", started=3.0, address=("::1", 4000)),
        record(id="relayed", metrics_port=9002, address=("", 0)),
        record(id="plain"),
    )
    assert prometheus.targets(History().update(pools, {}, 0)) == [
        {"targets": ["127.0.0.1:9000"], "labels": {"server": "new", "host": "one"}},
        {"targets": ["[::1]:9001"], "labels": {"server": "six", "host": "two"}},
    ]
