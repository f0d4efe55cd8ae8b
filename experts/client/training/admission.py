"""Decides who is a member of each pool, and tells the others what to do about it."""

import logging
from collections.abc import Collection

from experts.client.training.channel import Channel, Key
from experts.errors import OutOfStepError
from experts.wire.frames import Header, Op
from experts.wire.messages import Version

logger = logging.getLogger(__name__)

SHUN_S = 30.0  # for a replica that its peers could not reach, or that did not finish copying in time
_JOIN_WAIT_S = 1.0  # that a commit waits for a copying replica, beyond twice its last copy's time


def review(channel: Channel, uid: str, rows: int) -> None:
    """Before a commit of `rows`, drops the members that have drifted or that cost more than they save."""
    roster, published = channel.rosters[uid], channel.swarm.replicas(uid)
    roster.forget_all_but(set(published))
    if drifted := roster.drifted():
        logger.info("repairing %s on %s, whose weights have drifted", uid, ", ".join(sorted(drifted)))
        roster.must_copy |= drifted
        roster.members -= drifted
    if rows:
        roster.choose_standbys({key: one.rate for key, one in published.items() if one.reachable}, rows)


def admit(channel: Channel, uids: Collection[str]) -> None:
    """Makes members of the replicas that are at their pool's version, or get there in a moment."""
    now = channel.swarm.now()
    orders = {key: order for uid in uids for key, order in _invitations(channel, uid, now).items()}
    # Those in step go first: one that has drifted is a member only if there is no other.
    answers = sorted(channel.ask(Op.STATUS, orders).items(), key=lambda one: (not one[1]["in_step"], one[0]))
    for (uid, key), status in answers:
        roster, version = channel.rosters[uid], status["version"]
        roster.report(key, status)
        roster.must_copy.discard(key)
        if status["ahead"]:
            raise OutOfStepError.ahead(uid, key, version.step, roster.version.step)
        if version in roster.attempts:  # it applied the open commit, and its answer was lost
            roster.move_to(version, set())
        if version == roster.version and (status["in_step"] or not roster.members):
            roster.members.add(key)
        elif version > roster.version:  # it applied an attempt that was given up
            roster.must_copy.add(key)
        elif wait_s := orders[uid, key]["wait_s"]:
            roster.shunned_until[key] = now + min(SHUN_S, 4 * wait_s)


def await_members(channel: Channel, uids: Collection[str]) -> None:
    """Raises NoReplicaError unless each pool has a member in time."""
    for uid in uids:  # or replays would keep going to others, who are never let in while it is a member
        published = channel.swarm.replicas(uid)
        channel.rosters[uid].members &= {key for key, one in published.items() if one.reachable}
    deadline = channel.deadline()
    while empty := [uid for uid in uids if not channel.rosters[uid].members]:
        admit(channel, empty)
        if empty := [uid for uid in empty if not channel.rosters[uid].members]:
            channel.pause(deadline, empty[0])


def direction(channel: Channel, uid: str, key: str) -> Header:
    """Where the pool stands, and whom to copy from."""
    roster, published = channel.rosters[uid], channel.swarm.replicas(uid)
    return {
        "as_of": Version(channel.epoch, channel.commit, channel.attempt),
        "current": roster.version,
        "base": roster.base,
        "sources": [(one, published[one].address) for one in sorted(roster.members) if one in published],
        "standby": roster.standby.get(key, ""),
        "copy": False,
    }


def _invitations(channel: Channel, uid: str, now: float) -> dict[Key, Header]:
    roster = channel.rosters[uid]
    orders = {}
    for key in roster.candidates([k for k, one in channel.swarm.replicas(uid).items() if one.reachable], now):
        wait_s = _JOIN_WAIT_S + 2 * roster.reports.get(key, {}).get("copy_s", 0.0)
        joining = {"copy": key in roster.must_copy, "wait_s": wait_s} if roster.members else {"wait_s": 0}
        orders[uid, key] = direction(channel, uid, key) | joining
    return orders
