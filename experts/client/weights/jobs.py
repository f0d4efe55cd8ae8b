"""Finds the trainer that handles need, and makes one if there is none. A local script never asks for one."""

import gc
import weakref
from collections.abc import Collection, Sequence
from typing import Any

from experts.client.pool.pool import Pool
from experts.client.training.trainer import Trainer, trainer_of, trainers_beside
from experts.client.weights.remote import RemoteWeights, alive
from experts.errors import TrainerConflict, UsageError


def trainer_for(experts: Collection[RemoteWeights]) -> Trainer:
    """One trainer of them all, so that their step is one commit. It lasts as long as their model."""
    for one in experts:
        if one.ranks:  # every rank must claim the same pools, whichever its own tokens have reached
            experts = [*experts, *one.ranks.trained()]
            break
    pools = dict.fromkeys(one.pool for one in experts)
    trainers = list(dict.fromkeys(map(trainer_of, pools)))
    if len(trainers) == 1 and (only := trainers[0]):
        return only
    for trainer in filter(None, trainers):
        if trainer.explicit:
            raise UsageError(
                f"{trainer.pools[0].uid} is trained by a RemoteOptimizer that lacks other experts: "
                "give it the whole model, or freeze the others with requires_grad_(False)"
            )
        trainer.check_whole()
        pools |= dict.fromkeys(trainer.pools if trainer.changed else ())
    _check_distinct(pools)
    group = next((one.ranks.group for one in experts if one.ranks), None)
    trainer = take_over(list(pools), None, group, explicit=False)
    for one in filter(None, map(alive.get, pools)):
        if one.ending:
            one.ending.detach()
        one.ending = weakref.finalize(one, trainer.abandon)
    return trainer


def summed(expert: RemoteWeights, norms: bool = False) -> Trainer:
    """Has the replicas sum its gradient, and those that are likely to be asked for next."""
    ledger = expert.ledger
    if expert.ranks and not expert.ranks.is_synced:
        raise UsageError(f"the gradient of {expert.pool.uid} cannot be read under DDP's no_sync()")
    if not (trainer := trainer_of(expert.pool)):
        try:
            trainer = trainer_for([expert] if expert.ranks else _with_neighbours(expert))
            if not expert.ranks:
                trainer.check_own(pool.uid for pool in trainer.pools if pool.carried)
        except TrainerConflict:  # which may be about a neighbour that is only being called
            trainer = trainer_for([expert])
    if expert.ranks and ledger.norms is not None and not trainer.explicit:
        return trainer  # its norms outlive a step and zero_grad, and summing again would need every rank
    if ledger.uid not in trainer.hold.summed or (norms and ledger.norms is None):
        everything = trainer.hold.ranks > 1
        uids = [
            uid
            for uid, one in trainer.ledgers.items()
            if everything
            or one is ledger
            or (one.pending and (one.looked or not trainer.by_uid[uid].carried))
        ]
        trainer.reduce(uids, norms)
    return trainer


def take_over(
    pools: Sequence[Pool], job: str | None, group: Any, explicit: bool, resets: bool = False
) -> Trainer:
    """Another model of this process has no optimizer to close, so it gives way to one that may carry on."""
    own = {pool.uid: pool for pool in pools}
    if trainers_beside(pools):
        gc.collect()
    displaced = {pool: one for pool, one in trainers_beside(pools).items() if not one.explicit}
    for pool, trainer in displaced.items():
        new = own[pool.uid]
        may_carry_on = explicit or resets or new.job == trainer.job or (new.carried and new.carried.loaded)
        if pool.uid in trainer.changed and not may_carry_on:
            raise TrainerConflict.other_run(pool.uid, trainer.job)
    for trainer in displaced.values():
        trainer.close()
    for trainer in filter(None, map(trainer_of, pools)):
        if not trainer.explicit:
            trainer.close()
    timeouts = max((alive[pool].timeouts for pool in pools if pool in alive), key=lambda one: one.wait_s)
    return Trainer(pools, job, timeouts, group, explicit)


def _with_neighbours(expert: RemoteWeights) -> list[RemoteWeights]:
    """Gradients are read one by one, and claiming their pools so would cost a round of requests for each."""
    found = {expert.pool.uid: expert}
    for one in list(alive.values()):
        pool, ledger = one.pool, one.ledger
        is_free = pool.membership.dht is expert.pool.membership.dht and not (ledger.hold or one.ranks)
        is_due = ledger.pending and (ledger.looked or not pool.carried)
        if (
            is_free
            and pool.job == expert.pool.job
            and pool.membership.alive
            and (is_due or _is_loaded_with(one, expert))
        ):
            found.setdefault(pool.uid, one)
    return list(found.values())


def _is_loaded_with(one: RemoteWeights, expert: RemoteWeights) -> bool:
    """What one `load_state_dict` gave to trained experts reaches their pools in one load."""
    if not (isinstance(one.loading, tuple) and isinstance(expert.loading, tuple)) or one.is_snapshot:
        return False
    return bool(one.loading[0] is expert.loading[0] and one.pool.carried and one.ledger.trainable())


def _check_distinct(pools: Collection[Pool]) -> None:
    seen: dict[str, Pool] = {}
    for pool in pools:
        if seen.setdefault(pool.uid, pool) is not pool:
            raise UsageError(
                f"two modules that are trained together are both {pool.uid}: to share an expert's weights, "
                "use one module in both places"
            )
