"""Finds servers for a stretch of a chain, and keeps looking until patience runs out."""

import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from balancer.calls.measure import Quote, Work
from balancer.calls.retry import Attempts
from balancer.route import Plan, Span, count_micro_batches, fastest_route
from experts.client.failover import POLL_S, Patience, other_pools
from experts.client.flight import Flight
from experts.client.lease import Replica, outcome_of
from experts.client.pool import Pool
from experts.client.stopwatch import timed
from experts.errors import GraphLost, NoReplicaError, ReplicaFault, few
from experts.pipeline.advice import serve_command
from experts.pipeline.booking import Booking

logger = logging.getLogger(__name__)


class Stretch(NamedTuple):
    """The blocks from `start` up to `stop`, with their replicas on one server."""

    start: int
    stop: int
    replicas: Sequence[Replica]

    def book(self, pools: Sequence[Pool], work: Work, blocks: int | None = None) -> Booking:
        """Decoding books only one of its `blocks`: that tells as much of the server, in far less time."""
        pairs = zip(pools[self.start : self.stop], self.replicas[:blocks], strict=False)
        return Booking([pool.book(replica, work) for pool, replica in pairs], self.replicas)


class _Survey(NamedTuple):
    """What the pools said, block by block from `start`."""

    start: int
    members: Sequence[Mapping[str, Replica]]
    quotes: Sequence[Mapping[str, Quote]]

    def covers(self, start: int, stop: int) -> bool:
        return self.start <= start and self.start + len(self.quotes) == stop

    def stretch(self, span: Span) -> Stretch:
        replicas = [own[span.server] for own in self.members[span.start : span.stop]]
        return Stretch(self.start + span.start, self.start + span.stop, replicas)


class RouteSearch:
    """One request's hunt for servers. It remembers who has let it down."""

    def __init__(self, pools: Sequence[Pool], patience: Patience) -> None:
        self._pools, self._patience = pools, patience
        self._attempts: Attempts | None = None
        self._stories: dict[str, str] = {}
        self._planned: tuple[_Survey, Plan] | None = None

    def route(self, start: int, stop: int, work: Work) -> list[Stretch]:
        """The fastest way over these blocks. Raises NoReplicaError."""
        survey = self._survey(start, stop, work)
        return list(map(survey.stretch, fastest_route(survey.quotes)))

    def hop(self, start: int, stop: int, work: Work) -> Stretch:
        """The first stretch of that way. While a plan holds, it asks only the first block's pool."""
        avoid = self._avoid(time.monotonic())
        if self._planned and self._planned[0].covers(start, stop):
            (survey, plan), (_, fresh) = self._planned, self._pools[start].quotes(work, avoid)
            if span := plan.hop(start - survey.start, fresh):
                return survey.stretch(span)
        survey = self._survey(start, stop, work)
        plan = Plan(survey.quotes)
        self._planned = None if avoid else (survey, plan)  # later blocks may go back to those servers
        return survey.stretch(plan.span(0))

    def note(self, flight: Flight[Any]) -> None:
        replica, error, self._planned = flight.lease.replica, flight.setback, None
        for lease in flight.lease.members():
            lease.replica.tally.expert.retry(error)
        if isinstance(error, ReplicaFault) and replica.id not in self._stories:
            logger.info("server %s failed on %s (%s); rerouting", replica.id, replica.uid, error)
        if replica.id in self._stories or not isinstance(error, GraphLost):  # one eviction is no trouble
            self._trouble().note(replica.id, outcome_of(error), time.monotonic())
        self._stories[replica.id] = str(error)

    def forget(self) -> None:
        """The blocks that were in trouble have been passed."""
        self._attempts = None

    def _survey(self, start: int, stop: int, work: Work) -> _Survey:
        """Waits until every block has a server."""
        pools = self._pools[start:stop]
        looked_up: set[Pool] = set()
        while True:
            now, attempts = time.monotonic(), self._attempts
            if attempts and attempts.lethal:
                raise self._give_up(pools, f"{len(attempts.crashed)} servers died on this call")
            avoid = self._avoid(now)
            members, quotes = zip(*(pool.quotes(work, avoid) for pool in pools), strict=True)
            if not (blocked := [pool for pool, own in zip(pools, quotes, strict=True) if not own]):
                return _Survey(start, members, quotes)
            if blocked[0] in looked_up or blocked[0].awaits_first_lookup():
                self._wait(blocked, now, blocked[0] in looked_up)
            else:  # its first lookup may have ended since it was quoted
                looked_up.add(blocked[0])

    def _wait(self, blocked: Sequence[Pool], now: float, looked_up: bool) -> None:
        pool, attempts = blocked[0], self._trouble()
        if looked_up:
            live = {replica.id for replica in pool.members() if not replica.link.down}
            if live and live <= attempts.timed_out:
                raise self._give_up(blocked, "every replica ran past the timeout")
            if now >= attempts.deadline:
                raise self._give_up(blocked, f"none took the call within {self._patience.wait_s:g} s")
            if not live:
                pool.directory.hurry()
        with timed("queue"):
            pool.wait(min(POLL_S, max(attempts.next_chance(now) - now, POLL_S / 10)))

    def _avoid(self, now: float) -> set[str]:
        return self._attempts.avoid(now) if self._attempts else set()

    def _trouble(self) -> Attempts:
        if self._attempts is None:
            self._attempts = Attempts(self._patience.wait_s, time.monotonic(), self._patience.max_crashes)
        return self._attempts

    def _give_up(self, pools: Sequence[Pool], reason: str) -> NoReplicaError:
        for pool in pools:
            pool.tally.unserved += 1
        down = {replica.id: replica.link.down for replica in pools[0].members() if replica.link.down}
        stories = [f"{key}: {why}" for key, why in {**down, **self._stories, **pools[0].left_out()}.items()]
        message = f"no replica of {few([pool.uid for pool in pools])}: {reason}."
        message += f" Servers: {few(stories, '; ')}." if stories else other_pools(pools[0])
        return NoReplicaError(message + serve_command(pools))


def plan_micro_batches(pools: Sequence[Pool], route: Sequence[Stretch], work: Work, rows: int) -> int:
    """Into how many parts a batch of `rows` is best cut on this route."""
    if rows < 2 or len(route) < 2:
        return 1
    quotes = [pool.quotes(work, ())[1] for pool in pools]
    spans = [Span(stretch.replicas[0].id, stretch.start, stretch.stop) for stretch in route]
    listed = all(span.server in own for span in spans for own in quotes[span.start : span.stop])
    hosts: dict[str, dict[str, float]] = {}
    for record in (stretch.replicas[0].record for stretch in route):
        hosts.setdefault(record.hostname, {})[record.id] = record.cpu_share
    return count_micro_batches(spans, quotes, rows, list(hosts.values())) if listed else 1


def cut(rows: int, count: int) -> list[slice]:
    """At most `count` parts, as equal as can be."""
    count = max(1, min(rows, count))
    return [slice(part * rows // count, (part + 1) * rows // count) for part in range(count)]
