"""The demo's replicas: starts and kills them, and keeps count of who does the work."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from string import ascii_uppercase

from experts import BalancedRemoteExpert
from experts.errors import ExpertsError
from experts.local.swarm import LocalServer

DISCOVERY_TIMEOUT_S = 30.0  # a ready server is normally seen within a second or two


@dataclass
class PacedReplica:
    name: str
    server: LocalServer
    state: str = "starting"
    capacity: float = 0.0
    rows: float = 0

    @property
    def in_pool(self) -> bool:
        return self.state not in ("starting", "killed")


@dataclass(frozen=True)
class WorkShare:
    of_capacity: float
    of_work: float


@dataclass
class Period:
    """A run of steps with the same replicas. Shares mean something only within one."""

    first_step: int
    last_step: int
    rows_before: dict[str, float]
    shares: dict[str, WorkShare] = field(default_factory=dict)


class Fleet:
    def __init__(self, expert: BalancedRemoteExpert, start_server: Callable[[float], LocalServer]) -> None:
        self.replicas: list[PacedReplica] = []
        self.periods: list[Period] = []
        self._expert = expert
        self._start_server = start_server

    def start(self, rows_per_s: float) -> PacedReplica:
        """Returns at once: the replica joins the pool when it is ready."""
        replica = PacedReplica(ascii_uppercase[len(self.replicas)], self._start_server(rows_per_s))
        self.replicas.append(replica)
        return replica

    def wait_for(self, replica: PacedReplica) -> None:
        """Returns once the client has the replica in its pool."""
        replica.server.wait_ready()
        deadline = time.monotonic() + DISCOVERY_TIMEOUT_S
        while all(stats.id != replica.server.id for stats in self._expert.expert_balancer.stats()):
            if time.monotonic() > deadline:
                raise ExpertsError(
                    f"replica {replica.name} is up, but was not seen in {DISCOVERY_TIMEOUT_S:.0f} s"
                )
            time.sleep(0.05)
        self._read_stats()

    def kill_latest_worker(self) -> PacedReplica:
        """Kills the replica that has done the most since the last `count`."""
        rows_before = {replica.name: replica.rows for replica in self.replicas}
        self._read_stats()
        victim = max(self.replicas, key=lambda replica: replica.rows - rows_before[replica.name])
        victim.server.kill()
        victim.state = "killed"
        return victim

    def count(self, step: int) -> None:
        """Adds a finished step to the shares."""
        rows_before = {replica.name: replica.rows for replica in self.replicas}
        self._read_stats()
        pool = [replica for replica in self.replicas if replica.in_pool]
        if not self.periods or list(self.periods[-1].shares) != [replica.name for replica in pool]:
            self.periods.append(Period(step, step, rows_before))

        period = self.periods[-1]
        rows = {replica.name: replica.rows - period.rows_before[replica.name] for replica in pool}
        all_rows = sum(rows.values()) or 1
        all_capacity = sum(replica.capacity for replica in pool) or 1
        period.last_step = step
        period.shares = {r.name: WorkShare(r.capacity / all_capacity, rows[r.name] / all_rows) for r in pool}

    def _read_stats(self) -> None:
        by_id = {stats.id: stats for stats in self._expert.expert_balancer.stats()}
        for replica in self.replicas:
            stats = by_id.get(replica.server.id)
            if stats is not None and replica.state != "killed":
                replica.state, replica.rows = stats.state, stats.rows
                replica.capacity = stats.capacity or 0.0
