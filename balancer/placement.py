"""Which experts one server should host, given what the others host. Values in, values out."""

import hashlib
import heapq
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from balancer.flow import Change, Flow

MARGIN = 0.05  # levels closer than this are equal: measured demand and capacity are no more exact
MIN_LEVEL = 0.05  # a swarm whose busiest server is idler than this has nothing to gain from a move
MAX_SWAPS = 32  # in one plan: it bounds the planning time, and the harm of a stale view
_MIN_RELIEF = 0.002  # of the load of the servers relieved: less does not pay for loading weights
_TRIED = 4  # experts to take, experts to give up, and servers to help: more found nothing better


class Host(NamedTuple):
    speed: float  # the demand that would keep its device busy
    experts: frozenset[str]
    moves: bool = True  # it follows this planner too


class Move(NamedTuple):
    drop: list[str]
    add: list[str]  # the most needed first; they fit once all of `drop` have gone


def plan(
    me: str,
    hosts: Mapping[str, Host],
    demand: Mapping[str, float],
    sizes: Mapping[str, int],
    budget: int,
    pinned: Collection[str] = (),
) -> Move:
    """The next move of server `me`, one of the live `hosts`. `sizes` are its candidates', in bytes.

    It never drops an expert that no other host has, and drops a `pinned` one only to cover another.
    """
    draft = _Draft(me, hosts, demand, sizes, budget, pinned)
    draft.cover()
    if not draft.added:  # until they are served, the demand for those just covered is unknown
        for _ in range(MAX_SWAPS):
            if not draft.improve():
                break
    draft.fill()
    return Move(draft.dropped, draft.added)


class _Draft:
    def __init__(
        self,
        me: str,
        hosts: Mapping[str, Host],
        demand: Mapping[str, float],
        sizes: Mapping[str, int],
        budget: int,
        pinned: Collection[str],
    ) -> None:
        self.dropped: list[str] = []
        self.added: list[str] = []
        self._me, self._hosts, self._sizes, self._pinned = me, hosts, sizes, set(pinned)
        self._free = budget - sum(sizes[expert] for expert in hosts[me].experts)
        speeds = {key: hosts[key].speed for key in sorted(hosts)}
        self._flow = Flow(speeds, {key: host.experts for key, host in hosts.items()}, demand)
        # Each server has an order of its own, so that those who decide at once choose differently.
        self._order = sorted(sizes, key=lambda expert: hashlib.sha256(f"{me} {expert}".encode()).digest())

    def cover(self) -> None:
        """Takes experts that nobody serves, in place of any that somebody else does."""
        missing = [expert for expert in self._order if expert not in self._flow.shares]
        spares = self._spares(())
        for expert in sorted(missing, key=lambda expert: -self._flow.demand.get(expert, 0.0)):
            if (room := self._room_for(expert, spares)) is not None:
                self._apply([*room, (self._me, expert, True)])
                del spares[: len(room)]

    def improve(self) -> bool:
        """Makes one swap that pays, if there is one."""
        flow = self._flow
        mean = sum(flow.loads.values()) / sum(flow.speeds.values())
        if max(map(flow.level, flow.speeds)) <= max(MIN_LEVEL, mean * (1 + MARGIN)):
            return False
        spares = self._spares(self._pinned)
        if changes := self._best(self._own_swaps(spares)) or self._best(self._handovers(spares)):
            self._apply(changes)
            flow.settle(1)
        return bool(changes)

    def fill(self) -> None:
        """Idle memory is of no use: it takes those with the most demand for their capacity."""
        flow = self._flow

        def need(expert: str) -> tuple[float, int]:
            holders = flow.shares[expert]
            return -flow.demand.get(expert, 0.0) / sum(flow.speeds[key] for key in holders), len(holders)

        others = [e for e in self._order if e in flow.shares and self._me not in flow.shares[e]]
        for expert in sorted(others, key=need):
            if self._sizes[expert] <= self._free and expert not in self.dropped:
                self._apply([(self._me, expert, True)])

    def _own_swaps(self, spares: Sequence[str]) -> Iterator[tuple[list[Change], float]]:
        for expert, price in self._wanted(self._me):
            for skipped in range(_TRIED):
                if (room := self._room_for(expert, spares[skipped:])) is not None:
                    yield [*room, (self._me, expert, True)], price

    def _handovers(self, spares: Sequence[str]) -> Iterator[tuple[list[Change], float]]:
        """An idle server cannot trade a cold last replica for a hot expert until another copies it."""
        flow = self._flow
        peers = [key for key in flow.speeds if key != self._me and self._hosts[key].moves]
        for peer in heapq.nsmallest(_TRIED, peers, key=flow.level):
            last = [
                e for e in self._order if flow.shares.get(e, {}).keys() == {peer} and e not in self.dropped
            ]
            if not last or not (wanted := self._wanted(peer)):
                continue
            cold = min(last, key=lambda expert: flow.demand.get(expert, 0.0))
            for expert, price in wanted:
                others = [spare for spare in spares if spare != expert]
                for skipped in range(_TRIED):
                    if (room := self._room_for(cold, others[skipped:])) is not None:
                        yield (
                            [*room, (self._me, cold, True), (peer, cold, False), (peer, expert, True)],
                            price,
                        )

    def _best(self, options: Iterator[tuple[list[Change], float]]) -> list[Change]:
        """The changes that gain most, of those that gain more than their price."""
        paying = [(gain, changes) for changes, price in options if (gain := self._flow.gain(changes)) > price]
        return max(paying, key=lambda option: option[0])[1] if paying else []

    def _wanted(self, server: str) -> list[tuple[str, float]]:
        """The experts that `server` would relieve most, each with the gain that is within the margin."""
        flow, found = self._flow, []
        levels = {key: flow.level(key) for key in flow.speeds}
        for expert in self._order:
            shares = flow.shares.get(expert)
            if not shares or server in shares or (server == self._me and expert in self.dropped):
                continue
            level = min(levels[key] for key in shares)
            if (gap := level - levels[server]) <= MARGIN * level or not flow.demand.get(expert):
                continue
            speed = sum(flow.speeds[key] for key, share in shares.items() if share) or flow.speeds[server]
            stiffness = 1 / speed + 1 / flow.speeds[server]
            moved = min(flow.demand[expert], gap / stiffness)
            if moved > _MIN_RELIEF * level * speed:
                gain = moved * (2 * gap - moved * stiffness)
                found.append((gain, flow.demand[expert], expert, MARGIN * level * moved))
        return [(expert, price) for *_, expert, price in heapq.nlargest(_TRIED, found)]

    def _spares(self, pinned: Collection[str]) -> list[str]:
        """Its experts that others serve too, those that it would miss least first."""
        flow, server = self._flow, self._me

        def loss(expert: str) -> tuple[float, float]:
            share = flow.shares[expert][server]
            heir = min((key for key in flow.shares[expert] if key != server), key=flow.level)
            rise = 2 * (flow.level(heir) - flow.level(server)) + share / flow.speeds[heir]
            return share * rise, flow.demand.get(expert, 0.0)

        shared = [e for e in self._order if server in (held := flow.shares.get(e, ())) and len(held) > 1]
        return sorted((expert for expert in shared if expert not in pinned), key=loss)

    def _room_for(self, expert: str, spares: Sequence[str]) -> list[Change] | None:
        """Drops as many of the first `spares` as `expert` needs. None if all of them are too few."""
        lacking, drops = self._sizes[expert] - self._free, []
        for spare in spares:
            if lacking <= 0:
                break
            lacking -= self._sizes[spare]
            drops.append((self._me, spare, False))
        return drops if lacking <= 0 else None

    def _apply(self, changes: Sequence[Change]) -> None:
        self._flow.apply(changes)
        for server, expert, hosts in changes:
            self._pinned.add(expert)  # a replica that is only planned is no reason to drop a real one
            if server == self._me:
                (self.added if hosts else self.dropped).append(expert)
                self._free += self._sizes[expert] * (-1 if hosts else 1)
