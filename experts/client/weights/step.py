"""One optimizer step on handles, whichever optimizer asks for it."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from experts.client.training.groups import Settings
from experts.client.training.trainer import Trainer
from experts.errors import NonFiniteGradientError, few
from experts.wire.frames import Header
from experts.wire.manifest import Plan, WeightStep


class Stepped(NamedTuple):
    """One trained weight of one expert."""

    uid: str
    slot: int
    group: int
    fresh: bool = False


def prepare(
    trainer: Trainer, wanted: Sequence[Stepped], groups: Sequence[Settings], keep: bool
) -> tuple[Header, dict[str, Plan]]:
    """Sums the gradients, and returns the commit to apply. With `keep`, they outlive it.

    Raises NonFiniteGradientError with the gradients dropped.
    """
    ledgers, uids = trainer.ledgers, dict.fromkeys(one.uid for one in wanted)
    trainer.check_own(uids)
    trainer.reduce(uids)
    steps: dict[str, list[WeightStep | None]] = {}
    if bad := [f"{uid} on replica {ledgers[uid].not_finite}" for uid in uids if ledgers[uid].not_finite]:
        _refuse(trainer, uids, f"the gradient of {few(bad, '; ')} is not finite")
    for uid, slot, group, fresh in wanted:
        ledger = ledgers[uid]
        ledger.check(slot)
        if not math.isfinite(factor := ledger.factors.get(slot, 1.0)):
            _refuse(
                trainer,
                uids,
                f"the gradient of {uid} was scaled by {factor}, as clipping does if the gradient of the "
                "local weights is not finite",
            )
        if uid in trainer.ready:
            step = WeightStep(
                group, factor / trainer.hold.ranks, ledger.bounds.get(slot), slot in ledger.zeros, fresh
            )
            (steps.get(uid) or steps.setdefault(uid, [None] * ledger.slots))[slot] = step
    return {"scale": 1.0, "groups": list(groups), "keep": keep}, {
        uid: tuple(own) for uid, own in steps.items()
    }


def _refuse(trainer: Trainer, uids: Iterable[str], reason: str) -> None:
    for uid in uids:
        trainer.ledgers[uid].clear()
    raise NonFiniteGradientError(f"{reason}, so no step was taken")
