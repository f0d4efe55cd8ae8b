"""Keeps apart the models of one process that are clients of the same replicas."""

import weakref
from collections.abc import Iterable, Sequence

from experts.client.pool.carried import Carried
from experts.client.pool.pool import Pool

_trained: "weakref.WeakSet[Pool]" = weakref.WeakSet()  # clients that take their pool's weights for their own
_DISPLACED = (
    "the weights that this model trained in {} are gone, since another model has taken over its pool: load a "
    "saved state into it. To keep a model while another trains, make a deep copy of it first"
)


def displace(pools: Sequence[Pool], remember: bool) -> None:
    """These are about to be changed, and a model that trained them earlier must not go on with the result."""
    for other in beside(pools, _trained):
        _trained.discard(other)
        if not other.carried:
            other.carry(Carried({}, refusal=_DISPLACED.format(other.uid)))
    if remember:
        _trained.update(pools)


def forget(pool: Pool) -> None:
    _trained.discard(pool)


def beside(pools: Sequence[Pool], others: Iterable[Pool]) -> list[Pool]:
    own = {pool.uid: pool for pool in pools}
    given = set(pools)
    return [
        other
        for other in list(others)
        if other not in given
        and other.uid in own
        and other.membership.published.keys() & own[other.uid].membership.published.keys()
    ]
