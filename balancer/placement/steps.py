"""The way from a placement to a target, in steps that each leave every expert with a replica.

A stray is an expert that none of its servers in the target hosts yet. Its replica cannot go until one does,
so strays move first, through a slot borrowed from a replica that others have too if need be.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from balancer.placement.load import Host, Move, Target

_MAX_STEPS = 30  # a few minutes, by when demand has changed anyway
_LIMITS = (0.25, 0.5, 1.0, math.inf)  # in mean levels, on the harm of a drop: raised only if nobody can move


def step(hosts: Mapping[str, Host], target: Target, demand: Mapping[str, float]) -> dict[str, Move]:
    """The next move of each server in `target`. They can be made in any order, or at once."""
    for limit in _LIMITS:
        moves = _Step(hosts, target, demand, limit).make()
        if any(move.add for move in moves.values()):
            break
    return moves


def reachable(hosts: Mapping[str, Host], target: Target, demand: Mapping[str, float]) -> bool:
    """Not every target is: memory may be too tight for the experts to pass each other."""
    now = dict(hosts)
    for _ in range(_MAX_STEPS):
        if all(experts <= now[key].experts for key, experts in target.items()):
            return True
        for key, (drop, add) in step(now, target, demand).items():
            now[key] = now[key]._replace(experts=now[key].experts - {*drop} | {*add})
    return False


class _Step:
    def __init__(
        self, hosts: Mapping[str, Host], target: Target, demand: Mapping[str, float], limit: float
    ) -> None:
        self._hosts, self._target, self._demand = hosts, target, demand
        self._moves = {key: Move([], []) for key in sorted(target) if key in hosts}
        self._free = {key: hosts[key].free(hosts[key].experts) for key in self._moves}
        # Both count down with drops, but not up: a replica that is only planned is no reason to drop one.
        self._copies = Counter(expert for host in hosts.values() for expert in host.experts)
        self._settled = Counter(
            expert for key, host in hosts.items() for expert in host.experts & target.get(key, host.experts)
        )
        self._awaited = {expert for key in self._moves for expert in target[key] - hosts[key].experts}
        self._speeds: dict[str, float] = defaultdict(float)  # of each expert's servers together
        for key in sorted(hosts):
            for expert in hosts[key].experts:
                self._speeds[expert] += hosts[key].speed
        mean = sum(demand.get(e, 0.0) for e in sorted(self._copies)) / sum(h.speed for h in hosts.values())
        self._limit = limit * mean if mean else math.inf

    def make(self) -> dict[str, Move]:
        for key in self._moves:
            self._take(
                key, [expert for expert in self._wanted(key) if not self._settled[expert]], borrow=True
            )
        if not any(move.add for move in self._moves.values()):
            self._lend()
        for key in self._moves:
            self._take(key, self._wanted(key), borrow=False)
        return self._moves

    def _wanted(self, key: str) -> list[str]:
        host = self._hosts[key]
        lacking = self._target[key] - host.experts - {*self._moves[key].add}
        return self._coldest_first(expert for expert in lacking if expert in host.sizes)[::-1]

    def _take(self, key: str, experts: list[str], borrow: bool) -> bool:
        """Takes as many of `experts` as it can make room for, and says whether it took any."""
        if not experts:
            return False
        host, kept, (drop, add) = self._hosts[key], self._target[key], self._moves[key]
        held, before = self._coldest_first(host.experts - {*drop}), len(add)
        spares = [expert for expert in held if expert not in kept and self._copies[expert] > 1]
        if borrow:
            spares += [expert for expert in held if expert in kept and self._settled[expert] > 1]
        spares = [expert for expert in spares if self._harm(key, expert) <= self._limit]
        for expert in experts:
            count, free = host.make_room(expert, self._free[key], spares)
            if free >= 0:
                going, spares, self._free[key] = spares[:count], spares[count:], free
                self._copies.subtract(going)
                self._settled.subtract(kept.intersection(going))
                drop += going
                add.append(expert)
        return len(add) > before

    def _lend(self) -> None:
        """Servers full of last replicas cannot exchange two of them until a third holds one for a while."""
        blocked = [key for key in self._moves if any(not self._settled[e] for e in self._wanted(key))]
        strays = [e for key in blocked for e in self._hosts[key].experts if not self._settled[e]]
        for expert in self._coldest_first(strays):
            for key in self._moves:
                host = self._hosts[key]
                if expert in host.sizes and expert not in host.experts and self._take(key, [expert], True):
                    return

    def _harm(self, key: str, expert: str) -> float:
        """The level that the expert would add to its other servers, unless that is as the target has it."""
        if expert not in self._target[key] and (expert not in self._awaited or not self._settled[expert]):
            return 0.0
        return self._demand.get(expert, 0.0) / max(self._speeds[expert] - self._hosts[key].speed, 1e-9)

    def _coldest_first(self, experts: Iterable[str]) -> list[str]:
        return sorted(experts, key=lambda expert: (self._demand.get(expert, 0.0), expert))
