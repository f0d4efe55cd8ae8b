"""A new trainer's first moves: fence out the old one, finish its last commit, and find each pool's state."""

from collections.abc import Collection

from experts.client.training.channel import Answers, Channel
from experts.errors import TrainerConflict
from experts.wire.frames import Header, Op
from experts.wire.messages import Version


def take_over(channel: Channel, least_epoch: int) -> Answers:
    """Every reachable replica's status and description."""
    used = [max(status["epoch"], status["version"].epoch) for status in _await_vacancy(channel).values()]
    channel.epoch = max(least_epoch, 1 + max(used))
    deadline = channel.deadline()
    while True:
        found = survey(channel, channel.rosters, channel.claim | {"describe": True})
        newest = {uid: newest_of(found, uid) for uid in channel.rosters}
        owed = _owed(found, newest)
        finishing = {
            (uid, key): {"next": status["pending"], "order": owed[uid][1]}
            for (uid, key), status in found.items()
            if uid in owed and status["pending"] and status["pending"][:2] == owed[uid][0][:2]
        }
        if any(answer["applied"] for answer in channel.ask(Op.APPLY, finishing).values()):
            continue
        silent = any((uid, key) not in found for uid in owed for key in channel.swarm.replicas(uid))
        if not (finishing or silent) or channel.swarm.now() >= deadline:
            break
        channel.swarm.pause()
    for uid, roster in channel.rosters.items():
        # A pool that lacks a commit is left with no member: using it is an error, until a load puts it right.
        roster.move_to(*((owed[uid][0], set()) if uid in owed else newest[uid]))
        roster.base = roster.version
    return found


def survey(channel: Channel, uids: Collection[str], common: Header, any_version: bool = False) -> Answers:
    """Every reachable replica's status, once each pool has one as new as any that is published."""
    deadline = channel.deadline()
    while True:
        published = {uid: channel.swarm.replicas(uid) for uid in uids}
        found = channel.swarm.ask(
            Op.STATUS, common, {(uid, key): {} for uid in uids for key in published[uid]}
        )
        for uid, replicas in published.items():
            version, holders = newest_of(found, uid)
            if not holders or not (any_version or all(one.version <= version for one in replicas.values())):
                channel.pause(deadline, uid)
                break
        else:
            return found


def newest_of(found: Answers, uid: str) -> tuple[Version, set[str]]:
    """The pool's newest version, and who has it."""
    versions = {key: status["version"] for (of, key), status in found.items() if of == uid}
    newest = max(versions.values(), default=Version())
    return newest, {key for key, version in versions.items() if version == newest}


def _owed(found: Answers, newest: dict[str, tuple[Version, set[str]]]) -> dict[str, tuple[Version, Header]]:
    """The pools that lack a commit that another has taken: its version, and its order."""
    applied = {status["version"][:2]: status["order"] for status in found.values() if status["order"]}
    return {
        uid: (Version(commit[0], commit[1], 0, step), order)
        for commit, order in sorted(applied.items())
        for uid, step in order["steps"].items()
        if uid in newest and newest[uid][0][:2] < commit
    }


def _await_vacancy(channel: Channel) -> Answers:
    """A holder that is heard from again while we watch is alive. One that is not loses its lease."""
    deadline = channel.deadline()
    first_heard: dict[tuple[str, str], float] = {}
    while True:
        found = survey(channel, channel.rosters, {})
        held = {key: status for key, status in found.items() if status["job"] not in (None, channel.job)}
        if not held:
            return found
        for key, status in held.items():
            alive = first_heard.setdefault(key, status["heard_at"]) != status["heard_at"]
            if alive or channel.swarm.now() > deadline:
                raise TrainerConflict(
                    f"{key[0]} is being trained by {status['job']}: "
                    "stop that trainer, or close() its optimizer"
                )
        channel.swarm.pause()
