"""Where a trainer's pools start from: the state that the last trainer left, or a saved one."""

from collections.abc import Collection, Mapping

from experts.client.training.membership import MAX_ROUNDS, Answers, ClaimedPools, Key
from experts.errors import NoReplicaError, TrainerConflict
from experts.wire.frames import Header, Op
from experts.wire.messages import Version


def take_over(pools: ClaimedPools, least_epoch: int) -> Answers:
    """Every reachable replica's status and description."""
    used = [max(status["epoch"], status["version"].epoch) for status in _await_free_lease(pools).values()]
    pools.epoch = max(least_epoch, 1 + max(used))
    deadline = pools.deadline()
    while True:
        found = _survey(pools, pools, pools.claim | {"describe": True})
        newest = {uid: _newest_of(found, uid) for uid in pools}
        missed = _missed_commits(found, newest)
        finishing = {
            (uid, key): {"next": status["pending"], "order": missed[uid][1]}
            for (uid, key), status in found.items()
            if uid in missed and status["pending"] and status["pending"][:2] == missed[uid][0][:2]
        }
        if any(answer["applied"] for answer in pools.ask(Op.APPLY, finishing).values()):
            continue
        silent = any((uid, key) not in found for uid in missed for key in pools.swarm.replicas(uid))
        if not (finishing or silent) or pools.swarm.now() >= deadline:
            break
        pools.swarm.pause()
    for uid, pool in pools.items():
        # A pool that lacks a commit is left with no member: using it is an error, until a load puts it right.
        pool.move_to(*((missed[uid][0], set()) if uid in missed else newest[uid]))
        pool.base = pool.version
    return found


def _survey(pools: ClaimedPools, uids: Collection[str], common: Header, any_version: bool = False) -> Answers:
    """Every reachable replica's status, once each pool has one as new as any that is published."""
    deadline = pools.deadline()
    while True:
        published = {uid: pools.swarm.replicas(uid) for uid in uids}
        found = pools.swarm.ask(Op.STATUS, common, {(uid, key): {} for uid in uids for key in published[uid]})
        for uid, replicas in published.items():
            version, holders = _newest_of(found, uid)
            if not holders or not (any_version or all(one.version <= version for one in replicas.values())):
                pools.pause(deadline, uid)
                break
        else:
            return found


def _newest_of(found: Answers, uid: str) -> tuple[Version, set[str]]:
    """The pool's newest version, and who has it."""
    versions = {key: status["version"] for (of, key), status in found.items() if of == uid}
    newest = max(versions.values(), default=Version())
    return newest, {key for key, version in versions.items() if version == newest}


def _missed_commits(
    found: Answers, newest: dict[str, tuple[Version, set[str]]]
) -> dict[str, tuple[Version, Header]]:
    """The pools that lack a commit that another has taken: its version, and its APPLY."""
    applied = {status["version"][:2]: status["order"] for status in found.values() if status["order"]}
    return {
        uid: (Version(commit[0], commit[1], 0, step), command)
        for commit, command in sorted(applied.items())
        for uid, step in command["steps"].items()
        if uid in newest and newest[uid][0][:2] < commit
    }


def _await_free_lease(pools: ClaimedPools) -> Answers:
    """A holder that is heard from again while we watch is alive. One that is not loses its lease."""
    deadline = pools.deadline()
    first_heard: dict[tuple[str, str], float] = {}
    while True:
        found = _survey(pools, pools, {})
        held = {key: status for key, status in found.items() if status["job"] not in (None, pools.job)}
        if not held:
            return found
        for key, status in held.items():
            alive = first_heard.setdefault(key, status["heard_at"]) != status["heard_at"]
            if alive or pools.swarm.now() > deadline:
                raise TrainerConflict(
                    f"{key[0]} is being trained by {status['job']}: "
                    "stop that trainer, or close() its optimizer"
                )
        pools.swarm.pause()


def load(pools: ClaimedPools, states: Mapping[str, Header]) -> dict[str, str]:
    """Under a new version. Returns each pool's checksum."""
    checksums: dict[str, str] = {}
    for _ in range(MAX_ROUNDS):
        if not (todo := [uid for uid in states if uid not in checksums]):
            return checksums
        found = _survey(pools, todo, pools.claim, any_version=True)
        pools.commit += 1
        commands: dict[Key, Header] = {}
        for uid in todo:
            pool, state = pools[uid], states[uid]
            current, holders = _newest_of(found, uid)
            is_half = state["weights"] is None or state["moments"] is None
            if is_half and pool.loaded and current < pool.version:
                # The other half of this state has just been loaded, and only a replica that has it will do.
                pool.loaded, pool.members = False, set()
                pools.await_members([uid])
                pool.loaded, current, holders = True, pool.version, pool.members
            step = current.step if state["step"] is None else state["step"]
            command = {
                **state,
                "current": current,
                "next": Version(pools.epoch, pools.commit, 0, step),
                # Equal weights may keep their version, unless a newer one could turn up.
                "may_keep": current == pool.version and pool.settled,
            }
            commands |= {(uid, key): command for key in holders}
            pool.members, pool.settled = set(), False
        answers = {key: answer for key, answer in pools.ask(Op.LOAD, commands).items() if answer["loaded"]}
        for uid in todo:
            version, holders = _newest_of(answers, uid)
            if holders:
                pool = pools[uid]
                pool.move_to(version, holders)
                pool.base, pool.loaded = None, True
                checksums[uid] = answers[uid, min(holders)]["checksum"]
    raise NoReplicaError(f"loading into {', '.join(states)} failed {MAX_ROUNDS} times")
