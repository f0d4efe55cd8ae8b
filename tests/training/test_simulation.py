"""The commit protocol under seeded fault schedules. `SCHEDULES=50000 pytest ...` runs more of them."""

import os
from collections import Counter

import pytest

from experts.client.training import takeover
from experts.server.training.state import TrainedReplica
from experts.server.training.sync.replica import SyncReplica
from experts.wire.orders import digest
from tests.training.simulation import World

SCHEDULES = int(os.environ.get("SCHEDULES", "2500"))


def run(seeds):
    stats = Counter()
    for seed in seeds:
        try:
            stats += World(seed).run()
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
    return stats


def test_no_fault_schedule_loses_or_doubles_an_update():
    stats = run(range(SCHEDULES))
    rare = ("commits finished by a successor", "commits dropped", "trainers thawed", "errors")
    rare += ("commits with a carried gradient", "carried gradients lost", "resets")
    assert all(stats[event] >= 10 for event in rare), stats
    assert stats["takeovers beyond the guarantee"] < SCHEDULES / 20, stats


def test_a_seed_always_plays_the_same_schedule():
    assert run(range(20)) == run(range(20))


def skip_the_id_check(monkeypatch):
    seal = SyncReplica.seal
    monkeypatch.setattr(
        SyncReplica, "seal", lambda self, command: seal(self, {**command, "ids": digest(self._ids)})
    )


def count_a_repeated_backward(monkeypatch):
    counts = SyncReplica.counts
    monkeypatch.setattr(
        SyncReplica, "counts", lambda self, backward_id: counts(self, {**backward_id, "id": ""})
    )


def serve_any_weights(monkeypatch):
    monkeypatch.setattr(SyncReplica, "check_call", lambda self, floor, exactly: None)


def leave_a_commit_half_applied(monkeypatch):
    monkeypatch.setattr(takeover, "_missed_commits", lambda found, newest: {})


def copy_no_moments(monkeypatch):
    snapshot = TrainedReplica.snapshot
    monkeypatch.setattr(TrainedReplica, "snapshot", lambda self: {**snapshot(self), "moments": {}})


@pytest.mark.parametrize(
    ("break_a_rule", "complaint"),
    [
        (skip_the_id_check, "lost or doubled"),
        (count_a_repeated_backward, "lost or doubled"),
        (serve_any_weights, "stale weights"),
        (leave_a_commit_half_applied, "some experts took a commit"),
        (copy_no_moments, "one version, two states"),
    ],
)
def test_the_simulation_catches_a_broken_rule(monkeypatch, break_a_rule, complaint):
    break_a_rule(monkeypatch)
    for seed in range(1000):
        try:
            World(seed).run()
        except AssertionError as error:
            if complaint in str(error):
                return
    pytest.fail("no schedule noticed")
