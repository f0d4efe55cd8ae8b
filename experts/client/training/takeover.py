"""Where a trainer's pools start from: the state that the last trainer left, or a saved one."""

import itertools
import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from experts.client.training.membership import MAX_ROUNDS, Answers, ClaimedPools, Key
from experts.client.training.save_points import ask_saved, latest_whole
from experts.errors import NoReplicaError, TrainerConflict, UsageError, few
from experts.wire.frames import Header, Op
from experts.wire.manifest import as_of, read_manifest
from experts.wire.messages import Version, flatten

logger = logging.getLogger(__name__)

_LOAD_TENSORS, _LOAD_BYTES = 8192, 1 << 30  # in one round of requests: well within a frame's limits

Newest = dict[str, tuple[Version, set[str]]]  # each pool's newest version, and who has it


def take_over(pools: ClaimedPools, least_epoch: int, known: dict[str, Version]) -> dict[str, dict[str, Any]]:
    """Each expert's description. `known` are versions that have existed, and gains those that it hears of."""
    vacant = _await_free_lease(pools, known).values()
    pools.epoch = max(least_epoch, 1 + max(max(one["epoch"], one["version"].epoch) for one in vacant))
    pools.epoch = max(pools.epoch, 1 + max(known.values()).epoch)
    deadline = pools.deadline()
    while True:
        found = _survey(pools, pools, pools.claim | {"describe": True, "orders": True}, known)
        newest = _newest(found)
        missed = _missed_commits(found, newest)
        finishing: dict[Version, tuple[Header, dict[Key, Header]]] = {}
        for (uid, key), status in found.items():
            if uid in missed and status["pending"] and status["pending"][:2] == as_of(missed[uid][1])[:2]:
                _, commands = finishing.setdefault(as_of(missed[uid][1]), (missed[uid][1], {}))
                commands[uid, key] = {"next": status["pending"]}
        answers = [pools.ask(Op.APPLY, commands, order=order) for order, commands in finishing.values()]
        if any(answer["applied"] for some in answers for answer in some.values()):
            continue
        silent = any((uid, key) not in found for uid in missed for key in pools.swarm.replicas(uid))
        if not (finishing or silent) or pools.swarm.now() >= deadline:
            break
        pools.swarm.pause()
    for (uid, _), status in found.items():
        known[uid] = max(known[uid], status.get("heard", Version()))
    for uid, pool in pools.items():
        due = max(known[uid], missed[uid][0]) if uid in missed else known[uid]
        # A pool that lacks a commit is left with no member: using it is an error, until a load puts it right.
        pool.move_to(*((due, set()) if newest[uid][0][:2] < due[:2] else newest[uid]))
        pool.base, pool.job = pool.version, _job_of(uid, found, newest)
    checkpointed = {uid: missed[uid][0] if uid in missed else newest[uid][0] for uid in pools}
    if missed and all(known[uid][:2] <= checkpointed[uid][:2] for uid in pools):
        _go_back(pools, newest)
    return {uid: status for (uid, _), status in found.items()}


def _job_of(uid: str, found: Answers, newest: Newest) -> str | None:
    """The job that last changed the pool, if it has been changed and that is known."""
    version, holders = newest[uid]
    order = max((found[uid, key].get("order") or {} for key in holders), key=as_of)
    return None if version.is_first else order.get("other_jobs", {}).get(uid, order.get("job"))


def _go_back(pools: ClaimedPools, newest: Newest) -> None:
    """To the latest whole save point, if every server has restarted from a checkpoint. They do not agree."""
    holders = [(uid, key) for uid, (_, keys) in newest.items() for key in keys]
    saving = ask_saved(pools, holders)
    if not all(one["restarted"] for one in saving.values()) or not (whole := latest_whole(pools, saving)):
        return
    # An earlier trainer's may lie far back, or be of another run.
    if max(whole.values()).epoch < max(version for version, _ in newest.values()).epoch:
        return
    logger.warning(
        "the servers' latest checkpoints are of different commits, so the job goes back to the last one that "
        "all of them saved: %s",
        few([f"{uid} from step {pool.version.step} to {whole[uid].step}" for uid, pool in pools.items()]),
    )
    pools.commit += 1
    for uid, pool in pools.items():  # one whose load fails is behind
        pool.move_to(Version(pools.epoch, pools.commit, 0, whole[uid].step), set())
    nothing = {"weights": None, "moments": None}
    with suppress(NoReplicaError):
        load(pools, {uid: {**nothing, "point": point, "step": point.step} for uid, point in whole.items()})


def _survey(
    pools: ClaimedPools, uids: Collection[str], common: Header, known: dict[str, Version] | None = None
) -> Answers:
    """Every reachable replica's status, once each pool has one.

    With `known`, it notes the published versions there, and gives their replicas time to answer.
    """
    deadline = pools.deadline()
    while True:
        published = {uid: pools.swarm.replicas(uid) for uid in uids}
        found = pools.swarm.ask(Op.STATUS, common, {(uid, key): {} for uid in uids for key in published[uid]})
        newest = _newest(found)
        awaited = [uid for uid in uids if uid not in newest]
        if known is not None:
            for uid, replicas in published.items():
                listed = max((one.version for one in replicas.values()), default=Version())
                known[uid] = max(known[uid], listed)
                if uid in newest and newest[uid][0] < listed and pools.swarm.now() < deadline:
                    awaited.append(uid)
        if not awaited:
            return found
        if awaited[0] in newest:
            pools.swarm.pause()
        else:
            pools.pause(deadline, awaited[0])


def _newest(found: Answers) -> Newest:
    newest: Newest = {}
    for (uid, key), status in found.items():
        if uid not in newest or newest[uid][0] < status["version"]:
            newest[uid] = status["version"], set()
        if newest[uid][0] == status["version"]:
            newest[uid][1].add(key)
    return newest


def _missed_commits(found: Answers, newest: Newest) -> dict[str, tuple[Version, Header]]:
    """The pools that are behind the latest manifest that names them: the version in it, and its order."""
    orders = {
        (as_of(order), order["versions"]): order for one in found.values() if (order := one.get("order"))
    }
    due = {
        uid: (version, orders[key])
        for key in sorted(orders)
        for uid, version in read_manifest(orders[key]).items()
    }
    return {
        uid: due[uid] for uid, (version, _) in newest.items() if uid in due and version[:2] < due[uid][0][:2]
    }


def _await_free_lease(pools: ClaimedPools, known: dict[str, Version]) -> Answers:
    """A holder that is heard from again while we watch is alive. One that is not loses its lease."""
    deadline = pools.deadline()
    first_heard: dict[tuple[str, str], float] = {}
    while True:
        found = _survey(pools, pools, {}, known)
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
    """Under a new version. Returns each pool's checksum.

    Its manifest names them all, so if it is cut short, the pools that it did not reach are seen to be behind.
    """
    checksums: dict[str, str] = {}
    for _ in range(MAX_ROUNDS):
        if not (todo := [uid for uid in states if uid not in checksums]):
            return checksums
        newest = _newest(_survey(pools, todo, pools.claim))
        pools.commit, pools.attempt = pools.commit + 1, pools.attempt + 1
        commands: dict[Key, Header] = {}
        for uid in todo:
            pool, state = pools[uid], states[uid]
            current, holders = newest[uid]
            is_first = state.get("first", False)
            is_half = not is_first and (state["weights"] is None or state["moments"] is None)
            if is_half and pool.loaded and current < pool.version:
                # The other half of this state has just been loaded, and only a replica that has it will do.
                pool.loaded, pool.members = False, set()
                pools.await_members([uid])
                pool.loaded, current, holders = True, pool.version, pool.members
            step = current.step if state["step"] is None else state["step"]
            command = {
                **state,
                "current": current,
                "next": Version(pools.epoch, pools.commit, pools.attempt if is_first else 0, step),
                # Equal weights keep their moments, unless a newer state could turn up.
                "may_keep": current == pool.version and pool.settled,
            }
            commands |= {(uid, key): command for key in holders}
            pool.members, pool.settled = set(), False
        order = pools.manifest({uid: one["next"] for (uid, _), one in commands.items()})
        # Going back to a save point is no job's doing.
        order["other_jobs"] |= {uid: pools[uid].job for uid in todo if states[uid].get("point")}
        answers: Answers = {}
        for batch in _batches(commands):
            answers |= pools.ask(Op.LOAD, batch, order=order)
        for uid, (version, holders) in _newest(
            {k: one for k, one in answers.items() if one["loaded"]}
        ).items():
            pool = pools[uid]
            pool.move_to(version, holders)
            pool.base, pool.loaded = None, True
            checksums[uid] = answers[uid, min(holders)]["checksum"]
        for (uid, _), answer in answers.items():
            if "cannot" in answer and uid not in checksums:
                raise UsageError(
                    f"{uid} cannot be reset, since {answer['cannot']}: load a saved state, or restart its "
                    "servers without their checkpoints"
                )
    raise NoReplicaError(f"loading into {few(todo)} failed {MAX_ROUNDS} times")


def _batches(commands: Mapping[Key, Header]) -> Iterator[dict[Key, Header]]:
    """An expert's replicas stay in one, so that a frozen server can be left behind."""
    batch: dict[Key, Header] = {}
    count = nbytes = 0
    for _, keys in itertools.groupby(commands, lambda key: key[0]):
        theirs = {key: commands[key] for key in keys}
        tensors = flatten(next(iter(theirs.values())))[1]
        batch |= theirs
        count, nbytes = count + len(tensors), nbytes + sum(tensor.nbytes for tensor in tensors)
        if count >= _LOAD_TENSORS or nbytes >= _LOAD_BYTES:
            yield batch
            batch, count, nbytes = {}, 0, 0
    yield batch
