"""Gives pools a saved state, under a new version."""

from collections.abc import Mapping

from experts.client.training.admission import await_members
from experts.client.training.channel import MAX_ROUNDS, Channel, Key
from experts.client.training.takeover import newest_of, survey
from experts.errors import NoReplicaError
from experts.wire.frames import Header, Op
from experts.wire.messages import Version


def load(channel: Channel, states: Mapping[str, Header]) -> dict[str, str]:
    """Gives each pool the `weights`, `moments` and `step` that are not None. Returns checksums."""
    checksums: dict[str, str] = {}
    for _ in range(MAX_ROUNDS):
        if not (todo := [uid for uid in states if uid not in checksums]):
            return checksums
        found = survey(channel, todo, channel.claim, any_version=True)
        channel.commit += 1
        orders: dict[Key, Header] = {}
        for uid in todo:
            roster, state = channel.rosters[uid], states[uid]
            current, holders = newest_of(found, uid)
            if (
                roster.loaded
                and current < roster.version
                and (state["weights"] is None or state["moments"] is None)
            ):
                # The other half of this state has just been loaded, and only a replica that has it will do.
                roster.loaded, roster.members = False, set()
                await_members(channel, [uid])
                roster.loaded, current, holders = True, roster.version, roster.members
            step = current.step if state["step"] is None else state["step"]
            order = {
                **state,
                "current": current,
                "next": Version(channel.epoch, channel.commit, 0, step),
                # Equal weights may keep their version, unless a newer one could turn up.
                "may_keep": current == roster.version and roster.settled,
            }
            orders |= {(uid, key): order for key in holders}
            roster.members, roster.settled = set(), False
        answers = {key: answer for key, answer in channel.ask(Op.LOAD, orders).items() if answer["loaded"]}
        for uid in todo:
            version, holders = newest_of(answers, uid)
            if holders:
                roster = channel.rosters[uid]
                roster.move_to(version, holders)
                roster.base, roster.loaded = None, True
                checksums[uid] = answers[uid, min(holders)]["checksum"]
    raise NoReplicaError(f"loading into {', '.join(states)} failed {MAX_ROUNDS} times")
