"""What an expert says about itself."""

import time
from contextlib import suppress
from typing import Any

from balancer.calls.measure import Work
from experts.client.call.retry import Timeouts
from experts.client.call.runner import Attempt, run, until_served
from experts.client.pool.ledger import Ledger
from experts.client.pool.pool import Booking, Pool
from experts.errors import Refusal, ReplicaFault
from experts.wire.frames import Frame, Header, Op
from experts.wire.messages import INITIAL, field
from experts.wire.schema import read_schema


class ExpertInfo(dict[str, Any]):
    """Reads as a dict, like hivemind's, or by attribute."""

    def __init__(self, description: Header) -> None:
        super().__init__(
            keyword_names=tuple(field(description, "keyword_names", list)),
            forward_schema=read_schema(description.get("inputs")),
            outputs_schema=read_schema(description.get("outputs")),
        )

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def describe(pool: Pool, timeouts: Timeouts, fresh: bool = False) -> Header:
    """A replica's reply to INFO, asked for once. Raises NoReplicaError."""

    def ask(booking: Booking) -> Attempt[Header]:
        return Attempt(booking, Op.INFO, {"parts": [booking.replicas[0].part]}, (), timeouts.forward_s, _read)

    description = pool.membership.description
    if fresh or not description:
        description = pool.membership.description = run(until_served(pool, timeouts, Work(0), ask))
        pool.random_modes.update(m for m in (False, True, INITIAL) if m in description["random_modes"])
    return description


def layout_of(pool: Pool, timeouts: Timeouts) -> Header:
    """A `sync` expert's submodules and weights. A replica that is behind takes no calls, but tells them."""
    membership = pool.membership
    for replica in () if membership.description or membership.alive else membership.published.values():
        with suppress(ReplicaFault, Refusal):
            if not replica.link.down:
                deadline = time.monotonic() + timeouts.forward_s
                return field(
                    replica.link.request(Op.INFO, {"parts": [replica.part]}, (), deadline).header,
                    "layout",
                    dict,
                )
    return field(describe(pool, timeouts), "layout", dict)


def ledger_of(pool: Pool, timeouts: Timeouts) -> Ledger:
    if not pool.ledger:
        made = Ledger(pool.uid, field(layout_of(pool, timeouts), "slots", int))
        pool.ledger = pool.ledger or made  # another thread may have been quicker
    return pool.ledger


def _read(booking: Booking, reply: Frame) -> Header:
    ExpertInfo(reply.header)  # refuses a malformed one
    field(reply.header, "random_modes", list)
    return {"inputs": None, **reply.header}
