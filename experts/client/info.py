"""What an expert says about itself."""

from typing import Any

from balancer.calls.measure import Work
from experts.client.failover import Patience, Search
from experts.client.flight import Errand, Flight
from experts.client.lease import Lease
from experts.client.pool import Pool
from experts.wire.frames import Frame, Header, Op
from experts.wire.messages import field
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


def describe(pool: Pool, patience: Patience, fresh: bool = False) -> Header:
    """A replica's reply to INFO, asked for once. Raises NoReplicaError."""
    description = pool.description
    if fresh or not description:
        errand = Errand(Op.INFO, {}, (), patience.forward_s)
        description = Search(pool, patience).run(Work(0), lambda lease: Flight(lease, errand, _read))
        pool.description = description
        pool.random_modes.update(map(bool, description["random_modes"]))
    return description


def train_mode(pool: Pool, patience: Patience) -> str | None:
    """The servers' `--train`. Waits for a replica if none has been seen yet. Raises NoReplicaError."""
    if pool.train is None:
        describe(pool, patience)
    return pool.train


def _read(lease: Lease, reply: Frame) -> Header:
    ExpertInfo(reply.header)  # refuses a malformed one
    field(reply.header, "random_modes", list)
    return {"inputs": None, **reply.header}
