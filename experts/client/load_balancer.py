"""`LoadBalancer`: the public face of a pool."""

import copy
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from balancer.calls.measure import Work
from experts.client.call.retry import Retries, Timeouts, duration
from experts.client.pool.pool import Booking, Pool, ReplicaStats
from experts.client.pool.replica import Replica
from experts.closing import Closing
from experts.errors import ExpertsError, ReplicaFault, UsageError
from experts.swarm.upstream import DHT


class LoadBalancer(Closing):
    """Spreads work over the replicas of one expert, such as `key="ffn.0."`. Thread-safe.

    It keeps the pool fresh in the background, and uses only the replicas of one identity: the most
    common one when it is first used. `close()` is optional. With `hivemind_servers`, stock hivemind experts
    named `ffn.0.N` are replicas too.
    """

    def __init__(
        self,
        dht: DHT,
        key: str,
        update_period: float = 30.0,
        *,
        wait_timeout: float | None = 60.0,
        backward_task_size_multiplier: float = 2.5,
        hivemind_servers: bool = False,
    ) -> None:
        if not isinstance(dht, DHT):
            raise UsageError(f"dht should be a hivemind.DHT, such as connect(peers) returns, not {dht!r:.80}")
        if not isinstance(key, str) or not re.fullmatch(r"\D.*\d\.?", key):
            raise UsageError(f"{key!r} does not name an expert: use a prefix and an index, as in 'ffn.0.'")
        if not 0 < backward_task_size_multiplier < math.inf:
            raise UsageError(
                f"backward_task_size_multiplier should be positive, not {backward_task_size_multiplier}"
            )
        self.key = key
        self._timeouts = Timeouts(wait_s=duration("wait_timeout", wait_timeout, zero=True))
        period_s = duration("update_period", update_period)
        kind = Pool
        if hivemind_servers:
            from experts.client.stock.pool import MixedPool

            kind = MixedPool
        self._pool = kind(dht, key.removesuffix("."), period_s, backward_task_size_multiplier)

    @contextmanager
    def use_another_expert(self, task_size: float) -> Iterator[Replica]:
        """Books `task_size` rows on a replica for the length of the block.

        The replica has `.id`, `.uid` and `.capacity`. An exception from the block propagates, and rests the
        replica unless it is a RemoteExpertError or an interrupt. Raises NoReplicaError after `wait_timeout`.
        """
        if not 0 <= task_size < math.inf:
            raise UsageError(f"task_size should be a number of rows, not {task_size!r}")
        work = Work(task_size)
        booking = Booking([self._pool.pick(work) or Retries(self._timeouts).pick(self._pool, work)])
        blame: BaseException | None = None
        try:
            yield booking.replicas[0]
        except BaseException as error:
            foreign = isinstance(error, Exception) and not isinstance(error, ExpertsError)
            blame = ReplicaFault(str(error)) if foreign else error
            raise
        finally:
            booking.release(blame)

    def stats(self) -> list[ReplicaStats]:
        """Each replica's `id`, `capacity` and `state`, and our `rows`, `calls` and `failures` on it."""
        return self._pool.stats()

    def close(self) -> None:
        self._pool.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> "LoadBalancer":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _pool=copy.deepcopy(self._pool, memo))
        return twin

    def __reduce__(self) -> NoReturn:
        refuse_pickling(self._pool)


def refuse_pickling(pool: Pool) -> NoReturn:
    raise TypeError(
        f"the client of {pool.uid} holds live connections and cannot be pickled: save the model's "
        "state_dict(), or give the other process the peers' address"
    )
