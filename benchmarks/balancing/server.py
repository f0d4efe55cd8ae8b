"""A simulated server: one job at a time, fair between clients, and a record like the real one's."""

import heapq
import math
from dataclasses import dataclass
from typing import Any

from balancer.calls.measure import Offer
from balancing.scenarios import Machine

MAX_CALLS = 256  # as in `experts serve`
_AGEING = 4.0  # a call is overtaken by shorter ones for at most this many times its own cost


@dataclass(eq=False, slots=True)
class Call:
    client: int
    rows: int
    started_at: float
    avoid: tuple[str, ...] = ()
    ticket: Any = None
    arrived_at: float = 0.0
    cost_s: float = 0.0  # as the server predicts it


class Server:
    def __init__(self, server_id: str, at: int, machine: Machine) -> None:
        self.id, self.at, self.machine = server_id, at, machine
        self.alive = True
        self.calls = 0
        self.backlog_s = 0.0
        self.running: Call | None = None
        self.row_s = 1 / machine.rows_per_s
        self.offer = Offer(machine.rows_per_s * machine.overstates)
        self._queues: dict[int, list[tuple[float, int, Call]]] = {}
        self._turns: list[tuple[float, int]] = []  # waiting clients, by the device time that each has had
        self._served_s = self._busy_s = self._busy_until = self._published_busy_s = 0.0
        self._arrivals = 0

    def enqueue(self, call: Call, now: float) -> None:
        call.arrived_at, call.cost_s = now, call.rows * self.row_s
        self.calls += 1
        self._arrivals += 1
        self.backlog_s += call.cost_s
        if call.client not in self._queues:
            self._queues[call.client] = []
            heapq.heappush(self._turns, (self._served_s + call.cost_s, call.client))
        heapq.heappush(self._queues[call.client], (now + _AGEING * call.cost_s, self._arrivals, call))

    def start_next(self) -> Call | None:
        self.running = None
        if self._turns:
            self._served_s, client = heapq.heappop(self._turns)
            queue = self._queues[client]
            self.running = heapq.heappop(queue)[2]
            if queue:
                heapq.heappush(self._turns, (self._served_s + queue[0][2].cost_s, client))
            else:
                del self._queues[client]
            self.backlog_s = self.backlog_s - self.running.cost_s if self._turns else 0.0
        return self.running

    def occupy(self, seconds: float, now: float) -> None:
        self._busy_s, self._busy_until = self._busy_s + seconds, now + seconds

    def complete(self, call: Call, seconds: float) -> None:
        """Learns its speed as `experts.server.schedule.capacity.Meter` does."""
        self.calls -= 1
        weight = min(0.5, max(1 - math.exp(-seconds), 0.01))
        self.row_s *= 1 + weight * (min(seconds / call.rows / self.row_s, 4.0) - 1)

    def publish(self, period_s: float, now: float) -> None:
        busy_s = self._busy_s - max(0.0, self._busy_until - now)
        load, self._published_busy_s = (busy_s - self._published_busy_s) / period_s, busy_s
        self.offer = Offer(self.machine.overstates / self.row_s, load=min(load, 1.0))

    def kill(self) -> list[Call]:
        self.alive = False
        waiting = [entry[2] for queue in self._queues.values() for entry in queue]
        return [self.running, *waiting] if self.running else waiting
