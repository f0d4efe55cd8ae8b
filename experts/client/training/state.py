"""Moves a `sync` pool's state into a trainer's `state_dict`s, and back."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from balancer.calls.measure import Work
from experts.client.call.retry import Timeouts
from experts.client.call.runner import Attempt, run, until_served
from experts.client.pool.pool import Booking, Pool
from experts.client.training.trainer import Trainer, trainer_of
from experts.wire import orders
from experts.wire.frames import Frame, Op


def fetch(pool: Pool, timeouts: Timeouts, what: str) -> dict[str, Any]:
    """The "weights" or the "moments" of a current replica, with their version."""

    def attempt_on(booking: Booking) -> Attempt[dict[str, Any]]:
        ask = {"floor": pool.membership.floor, "weights": what == "weights", "moments": what == "moments"}
        header, tensors = orders.write_request([booking.replicas[0].part], {}, [ask])
        return Attempt(booking, Op.STATE, header, tensors, timeouts.forward_s, read)

    def read(booking: Booking, reply: Frame) -> dict[str, Any]:
        booking.report = None  # its time is no call's
        return orders.read_reply(reply, 1)[0]

    return run(until_served(pool, timeouts, Work(0), attempt_on))


def load_weights(pool: Pool, timeouts: Timeouts, weights: Mapping[str, Any]) -> None:
    """With no optimizer yet, rank 0 is the pool's trainer for a moment."""
    if trainer := trainer_of(pool):
        trainer.load_weights(pool.uid, weights)
    elif not (dist.is_available() and dist.is_initialized() and dist.get_rank()):
        trainer = Trainer([pool], None, timeouts, None, alone=True)
        try:
            trainer.load_weights(pool.uid, weights)
        finally:
            trainer.close()
    pool.weights_loaded = True
