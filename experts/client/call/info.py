"""What an expert says about itself."""

from typing import Any

from balancer.calls.measure import Work
from experts.client.call.retry import Timeouts
from experts.client.call.runner import Attempt, run, until_served
from experts.client.pool.pool import Booking, Pool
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


def _read(booking: Booking, reply: Frame) -> Header:
    ExpertInfo(reply.header)  # refuses a malformed one
    field(reply.header, "random_modes", list)
    return {"inputs": None, **reply.header}
