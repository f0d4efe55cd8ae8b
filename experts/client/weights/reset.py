"""Takes `sync` experts back to their first weights."""

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch.distributed as dist

from experts.client.pool.pool import Pool
from experts.client.training.state import fetch
from experts.client.training.trainer import Trainer, trainer_of
from experts.client.weights.jobs import take_over
from experts.client.weights.remote import RemoteWeights
from experts.errors import TrainerConflict

_RETRY_S = 0.5  # at most, before a rank tries again for a lease that another has for a moment

_initialised: "ContextVar[set[Pool] | None]" = ContextVar("initialised", default=None)  # by this `apply`


@contextmanager
def applying() -> Iterator[set[Pool]]:
    """`apply` meets parents last, and their `reset_parameters` must not undo what it drew for the layers."""
    pools = _initialised.get()
    token = _initialised.set(pools := set() if pools is None else pools)
    try:
        yield pools
    finally:
        _initialised.reset(token)


def is_initialised(pool: Pool) -> bool:
    return pool in (_initialised.get() or ())


def reset(experts: Sequence[RemoteWeights]) -> None:
    by_trainer: dict[Trainer | None, list[RemoteWeights]] = {}
    for one in experts:
        if one.is_snapshot:
            one.load(fetch(one.pool, one.timeouts, first=True)["weights"])
        else:
            by_trainer.setdefault(trainer_of(one.pool), []).append(one)
    if free := by_trainer.pop(None, None):  # first, since another job may refuse it
        _reset_unclaimed(free)
    for trainer, own in by_trainer.items():
        assert trainer
        trainer.reset(uids := {one.pool.uid for one in own})
        if not trainer.explicit and trainer.hold.ranks == 1 and uids == trainer.by_uid.keys():
            trainer.close()  # the next job need not wait for this model's end


def _reset_unclaimed(experts: Sequence[RemoteWeights]) -> None:
    """All the ranks of a script may be doing this, or only one."""
    pools = [one.pool for one in experts]
    before = [(pool, pool.job, pool.membership.untrained) for pool in pools]  # which a trainer changes
    has_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    deadline = time.monotonic() + has_ranks * max(one.timeouts.wait_s for one in experts)
    while True:
        try:
            trainer = take_over(pools, None, None, explicit=False, resets=True)
            try:
                return trainer.reset(trainer.by_uid)
            finally:
                trainer.close()
        except TrainerConflict:
            if time.monotonic() >= deadline:
                raise
            time.sleep(random.SystemRandom().uniform(0, _RETRY_S))  # not the script's own generator
        finally:
            for pool, job, untrained in before:
                pool.job, pool.membership.untrained = job, untrained
