"""Moves a `sync` pool's state into a trainer's `state_dict`s, and back."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from balancer.calls.measure import Work
from experts.client.failover import Patience, Search
from experts.client.flight import Errand, Flight
from experts.client.lease import Lease
from experts.client.pool import Pool
from experts.client.training.trainer import Trainer
from experts.wire import orders
from experts.wire.frames import Frame, Op


def fetch(pool: Pool, patience: Patience, what: str) -> dict[str, Any]:
    """The "weights" or the "moments" of a current replica, with their version."""

    def attempt(lease: Lease) -> Flight[dict[str, Any]]:
        ask = {"floor": pool.floor, "weights": what == "weights", "moments": what == "moments"}
        header, tensors = orders.write_request([lease.replica.part], {}, [ask])
        return Flight(lease, Errand(Op.STATE, header, tensors, patience.forward_s), read)

    def read(lease: Lease, reply: Frame) -> dict[str, Any]:
        lease.report = None  # its time is no call's
        return orders.read_reply(reply, 1)[0]

    return Search(pool, patience).run(Work(0), attempt)


def load_weights(pool: Pool, patience: Patience, weights: Mapping[str, Any]) -> None:
    """With no optimizer yet, rank 0 is the pool's trainer for a moment."""
    if pool.trainer:
        pool.trainer.load_weights(pool.uid, weights)
    elif not (dist.is_available() and dist.is_initialized() and dist.get_rank()):
        trainer = Trainer([pool], None, patience.wait_s, None, alone=True)
        try:
            trainer.load_weights(pool.uid, weights)
        finally:
            trainer.close()
    pool.weights_loaded = True
