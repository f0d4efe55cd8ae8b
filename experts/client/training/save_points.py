"""Has all of a job's servers save the same commit, and finds the latest such save point that is whole."""

from collections.abc import Iterable

from experts.client.training.membership import Answers, ClaimedPools, Key
from experts.wire.frames import Op
from experts.wire.messages import Version

_UNKNOWN_S = 60.0  # between looks at a job whose servers do not all save: their default interval


class SavePoints:
    """They come as often as the server with the longest `--checkpoint-every` saves."""

    def __init__(self, pools: ClaimedPools) -> None:
        self._pools, self._every_s = pools, _UNKNOWN_S
        self._made_at = self._look_at = pools.swarm.now()

    def after_commit(self) -> None:
        """Waits for no disk. A job of one expert needs none: its checkpoint is always whole."""
        pools, now = self._pools, self._pools.swarm.now()
        if len(pools) < 2 or now < self._look_at:
            return
        saving = ask_saved(pools, [(uid, key) for uid, pool in pools.items() for key in pool.members])
        self._every_s = max((answer["every_s"] for answer in saving.values()), default=_UNKNOWN_S)
        free = [key for key, answer in saving.items() if not answer["busy"]]
        if {uid for uid, _ in saving} != pools.keys():
            self._look_at = now + self._every_s
            return
        if now >= self._made_at + self._every_s and {uid for uid, _ in free} == pools.keys():
            whole = latest_whole(pools, saving)
            commands = {key: {"current": pools[key[0]].version, "keep": whole.get(key[0])} for key in free}
            pools.ask(Op.SAVE, commands, point=Version(pools.epoch, pools.commit))
            self._made_at = now
        self._look_at = max(self._made_at + self._every_s, now + self._every_s / 10)


def ask_saved(pools: ClaimedPools, replicas: Iterable[Key]) -> Answers:
    """What those that have a --checkpoint-dir say about it."""
    return {key: one for key, one in pools.ask(Op.SAVE, {key: {} for key in replicas}).items() if one}


def latest_whole(pools: ClaimedPools, saving: Answers) -> dict[str, Version]:
    """The latest save point that every pool has, with each pool's step in it. Empty if there is none."""
    points: dict[tuple[int, ...], dict[str, Version]] = {}
    for (uid, _), answer in saving.items():
        for point in answer["points"]:
            points.setdefault(point[:2], {})[uid] = point
    whole = [commit for commit, held in points.items() if len(held) == len(pools)]
    return points[max(whole)] if whole else {}
