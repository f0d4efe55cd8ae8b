"""Runs a policy through a scenario, event by event. Ours is the real `Balancer`."""

import heapq
import itertools
from collections.abc import Callable, Container, Mapping
from random import Random
from typing import Any

import numpy as np

from balancer.calls.choose import Balancer
from balancer.calls.measure import Offer, Outcome, Report, Work
from balancing.baselines import BASELINES, Booking, Policy
from balancing.results import Served
from balancing.scenarios import Scenario
from balancing.server import MAX_CALLS, Call, Server

OURS, IDEAL = "ours", "ideal"
POLICIES = (OURS, *BASELINES, IDEAL)
_PERIOD_S = 2.0  # servers publish, and clients read, this often
_EXPIRY_S = 10.0  # a dead server's record lingers
_PAUSE_S = 0.05  # when every replica has turned a call down


def simulate(scenario: Scenario, policy: str, saturated: bool, seed: int = 0) -> list[Served]:
    return _Run(scenario, policy, saturated, seed).run()


class _Run:
    def __init__(self, scenario: Scenario, policy: str, saturated: bool, seed: int) -> None:
        self.scenario, self.saturated = scenario, saturated
        self.now = 0.0
        self.servers = [Server(str(at), at, machine) for at, machine in enumerate(scenario.machines)]
        self._listed = {server.id: server for server in self.servers}
        self._rng, self._churn_rng = Random(seed + 1), Random(seed + 2)
        self._arrivals = scenario.arrivals(seed)
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._serial = itertools.count(len(self.servers))
        self._served: list[Served] = []
        make: Callable[[Random], Policy] = BASELINES.get(policy, Balancer)
        rngs = [Random(self._rng.random()) for _ in range(scenario.clients)]
        self._clients: list[Policy] = [make(rng) for rng in rngs]
        if policy == IDEAL:
            self._clients = [_Ideal(self)] * scenario.clients

    def run(self) -> list[Served]:
        scenario = self.scenario
        for server in self.servers:
            self._after(self._rng.random() * _PERIOD_S, self._publish, server)
        for client in self._clients:
            self._read(client, self._rng.random() * _PERIOD_S)
        if scenario.churn_per_s:
            self._after(1 / scenario.churn_per_s, self._churn)
        if self.saturated:
            for caller in range(scenario.callers):
                self._after(self._rng.random() * 0.1, self._call, caller % scenario.clients)
        else:
            self._next_arrival()
        while self._events:  # to the last reply, so that no slow call is left out
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        return self._served

    def _after(self, delay_s: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._events, (self.now + delay_s, next(self._serial), action, arguments))

    def _publish(self, server: Server) -> None:
        if server.alive and self.now < self.scenario.end_s:
            server.publish(_PERIOD_S, self.now)
            self._after(_PERIOD_S, self._publish, server)

    def _read(self, client: Policy, next_s: float = _PERIOD_S) -> None:
        if self.now < self.scenario.end_s:
            client.update({key: server.offer for key, server in self._listed.items()}, self.now)
            self._after(next_s, self._read, client)

    def _churn(self) -> None:
        if self.now >= self.scenario.end_s:
            return
        old = self._churn_rng.choice(self.servers)
        new = Server(str(next(self._serial)), old.at, old.machine)
        self.servers[old.at] = self._listed[new.id] = new
        for call in old.kill():
            self._after(old.machine.latency_s / 2, self._reply, old, call, Outcome.CRASHED, None)
        if self.now + _EXPIRY_S < self.scenario.end_s:
            self._after(_EXPIRY_S, self._listed.pop, old.id)  # type: ignore[arg-type]
        self._after(_PERIOD_S, self._publish, new)
        self._after(1 / self.scenario.churn_per_s, self._churn)

    def _next_arrival(self) -> None:
        if arrival := next(self._arrivals, None):
            self._after(arrival[0] - self.now, self._call, *arrival[1:])

    def _call(self, client: int, rows: int = 0) -> None:
        self._send(Call(client, rows or self._rng.choice(self.scenario.sizes), self.now))
        if not self.saturated:
            self._next_arrival()

    def _send(self, call: Call) -> None:
        client = self._clients[call.client]
        call.ticket = client.pick(Work(call.rows), self.now, call.avoid)
        if not call.ticket:
            call.avoid = ()
            self._after(_PAUSE_S, self._send, call)
        elif server := self._listed.get(call.ticket.replica_id):
            self._after(server.machine.latency_s / 2, self._arrive, server, call)
        else:
            client.finish(call.ticket, Outcome.CRASHED, self.now)
            client.set_reachable(call.ticket.replica_id, False)
            self._send(call)

    def _arrive(self, server: Server, call: Call) -> None:
        if server.alive and not server.machine.fails and server.calls < MAX_CALLS:
            server.enqueue(call, self.now)
            if not server.running:
                self._start(server)
            return
        refusal = Outcome.FAILED if server.machine.fails else Outcome.BUSY
        outcome = refusal if server.alive else Outcome.CRASHED
        self._after(server.machine.latency_s / 2, self._reply, server, call, outcome, None)

    def _start(self, server: Server) -> None:
        if call := server.start_next():
            seconds = call.rows / self.scenario.rate(server.machine, self.now) * self._rng.uniform(0.9, 1.1)
            seconds += server.machine.overhead_s
            server.occupy(seconds, self.now)
            self._after(seconds, self._complete, server, call, seconds)

    def _complete(self, server: Server, call: Call, seconds: float) -> None:
        if server.alive:
            server.complete(call, seconds)
            report = Report(self.now - seconds - call.arrived_at, seconds, server.backlog_s)
            self._after(server.machine.latency_s / 2, self._reply, server, call, Outcome.DONE, report)
            self._start(server)

    def _reply(self, server: Server, call: Call, outcome: Outcome, report: Report | None) -> None:
        client = self._clients[call.client]
        client.finish(call.ticket, outcome, self.now, report)
        if outcome is Outcome.DONE:
            self._served.append(Served(call.started_at, self.now, call.rows, server.at))
            if self.saturated and self.now < self.scenario.end_s:
                self._call(call.client)
            return
        if outcome is Outcome.CRASHED:
            client.set_reachable(server.id, False)
        call.avoid += (server.id,)
        self._send(call)


class _Ideal:
    """One dispatcher for all clients. It knows every true speed and queue, and picks the first to finish."""

    def __init__(self, run: _Run) -> None:
        self._run = run
        machines = run.scenario.machines
        self._slowing = [at for at, machine in enumerate(machines) if machine.slows]
        self._row_s = np.array([1 / machine.rows_per_s for machine in machines])
        self._link_s = np.array([np.inf if machine.fails else machine.latency_s for machine in machines])
        self._due_at = np.zeros(len(machines))
        self._rows = [0.0] * len(machines)
        self._places: dict[str, int] = {}

    def update(self, offers: Mapping[str, Offer], now: float) -> None: ...
    def set_reachable(self, replica_id: str, reachable: bool) -> None: ...

    def pick(self, work: Work, now: float, avoid: Container[str] = ()) -> Booking:
        scenario = self._run.scenario
        for at in self._slowing:
            self._row_s[at] = 1 / scenario.rate(scenario.machines[at], now)
        due_at = np.maximum(self._due_at, now + self._link_s) + work.rows * self._row_s
        at = int(due_at.argmin())
        self._due_at[at] = due_at[at]
        self._rows[at] += work.rows
        self._places[key := self._run.servers[at].id] = at
        return Booking(key, work.rows, now)

    def finish(self, ticket: Booking, outcome: Outcome, now: float, report: Report | None = None) -> None:
        at = self._places[ticket.replica_id]
        self._rows[at] -= ticket.rows
        self._due_at[at] = now + self._rows[at] * self._row_s[at]
