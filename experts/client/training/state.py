"""Moves a `sync` pool's state into a trainer's `state_dict`s, and back."""

import dataclasses
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from balancer.calls.measure import Work
from experts.client.call.info import describe
from experts.client.call.retry import Timeouts
from experts.client.call.runner import Attempt, run, until_served
from experts.client.pool.pool import Booking, Pool
from experts.client.training.trainer import Trainer, trainer_of
from experts.errors import NoReplicaError, Refusal, ReplicaFault, TrainerConflict
from experts.wire import orders
from experts.wire.frames import Frame, Op
from experts.wire.messages import field

_TURN_S = 0.1  # before a rank that met another's load looks again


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


def weight_names(pool: Pool, timeouts: Timeouts) -> list[str]:
    """A replica that is behind takes no calls, but it can tell them, and be loaded into."""
    membership = pool.membership
    for replica in () if membership.description else membership.published.values():
        with suppress(ReplicaFault, Refusal):
            if not replica.link.down:
                deadline = time.monotonic() + timeouts.forward_s
                reply = replica.link.request(Op.INFO, {"parts": [replica.part]}, (), deadline)
                return field(reply.header, "state_keys", list)
    return field(describe(pool, timeouts), "state_keys", list)


def load_weights(pool: Pool, timeouts: Timeouts, weights: Mapping[str, Any]) -> None:
    """With no optimizer yet, this process is the pool's trainer for a moment."""
    if trainer := trainer_of(pool):
        trainer.load_weights(pool.uid, weights)
    elif dist.is_available() and dist.is_initialized():
        _load_among_ranks(pool, timeouts, weights)
    else:
        _load_alone(pool, timeouts, weights)
    pool.weights_loaded = True


def _load_among_ranks(pool: Pool, timeouts: Timeouts, weights: Mapping[str, Any]) -> None:
    """Any of them may be loading the same expert, or none, so they cannot meet. They take turns."""
    deadline = time.monotonic() + timeouts.wait_s
    may_be_loaded = dist.get_rank() > 0
    while not (may_be_loaded and _has_weights(pool, timeouts, weights)):
        try:
            return _load_alone(pool, timeouts, weights)
        except TrainerConflict:
            if time.monotonic() >= deadline:
                raise
        may_be_loaded = True
        time.sleep(_TURN_S * (1 + dist.get_rank() / dist.get_world_size()))


def _load_alone(pool: Pool, timeouts: Timeouts, weights: Mapping[str, Any]) -> None:
    trainer = Trainer([pool], None, timeouts, None, alone=True)
    try:
        trainer.load_weights(pool.uid, weights)
    finally:
        trainer.close()


def _has_weights(pool: Pool, timeouts: Timeouts, weights: Mapping[str, Any]) -> bool:
    try:
        own = fetch(pool, dataclasses.replace(timeouts, wait_s=0.0), "weights")["weights"]
    except NoReplicaError:
        return False
    return all(
        isinstance(given, torch.Tensor) and torch.equal(own[key], given.to(own[key]))
        for key, given in weights.items()
    )
