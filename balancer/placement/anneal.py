"""Searches for a better placement of the whole swarm by simulated annealing."""

import math
import random
from collections.abc import Mapping

from balancer.placement.load import Change, Flow, Host, Target

_TRIES = 4000  # in one search: about 0.1 s
_HEAT = 1.0  # the rise in strain that is often accepted at first, in prices of a load; it cools to nothing
_RELOAD = 0.2  # loading every replica anew would have to take this share off the strain


def anneal(
    hosts: Mapping[str, Host], start: Target, demand: Mapping[str, float], rng: random.Random
) -> Target:
    """Changes only the servers in `start`. Every expert keeps a replica, and every server its budget."""
    search = _Annealer(hosts, start, demand, rng)
    flow, price = search.flow, _RELOAD / sum(len(host.experts) for host in hosts.values())
    for left in range(_TRIES, 0, -1):
        if not (changes := search.propose()):
            continue
        loads = sum(1 if takes else -1 for key, expert, takes in changes if expert not in hosts[key].experts)
        before, undo = flow.strain(), flow.apply(changes, search.outlets(changes))
        heat = _HEAT * price * left / _TRIES
        if math.log(flow.strain() / before) + price * loads < heat * rng.expovariate(1):
            search.keep(changes)
        else:
            flow.revert(undo)
    return {key: frozenset(search.held[key]) for key in start}


class _Annealer:
    def __init__(
        self, hosts: Mapping[str, Host], start: Target, demand: Mapping[str, float], rng: random.Random
    ) -> None:
        self._hosts, self._rng, self._movers = hosts, rng, sorted(start)
        self.held = {key: sorted(start.get(key, hosts[key].experts)) for key in sorted(hosts)}
        self.flow = Flow({key: hosts[key].speed for key in self.held}, self.held, demand)
        self._free = {key: hosts[key].free(experts) for key, experts in start.items()}
        self._servers = [key for key, experts in self.held.items() if experts]
        self._shared: dict[str, list[str]] = {}  # by server, worked out when first needed

    def propose(self) -> list[Change]:
        """One server copies an expert of a busy one, and makes room. Empty if the draw is not allowed."""
        rng, flow = self._rng, self.flow
        busy = max(rng.choice(self._servers), rng.choice(self._servers), key=flow.level)
        taker = rng.choice(self._movers)
        if taker == busy or not self.held[busy]:
            return []
        expert = rng.choice(self.held[busy])
        changes, free = [(taker, expert, True)], dict(self._free)
        if not self._takes(taker, expert, free):
            return []
        while free[taker] < 0:
            if (evicted := self._evict(taker, rng.random() < 0.5, changes, free)) is None:
                return []
            if len(flow.shares[evicted]) > 1 and rng.random() < 0.7:
                continue
            # It goes to the busy server in exchange, or in place of a spare replica anywhere.
            heir = busy if busy in free and rng.random() < 0.7 else rng.choice(self._movers)
            if not self._takes(heir, evicted, free):
                return []
            changes.append((heir, evicted, True))
            if heir == busy and (busy, expert, False) not in changes:
                changes.append((busy, expert, False))
                free[busy] += self._hosts[busy].sizes.get(expert, 0)
            while free[heir] < 0:
                spare = self._evict(heir, True, changes, free)
                if spare is None or len(flow.shares[spare]) == 1:
                    return []
        return changes

    def outlets(self, changes: list[Change]) -> list[str]:
        """For each server that changes, an expert through which it can pass load on to others."""
        servers = dict.fromkeys(key for key, _, _ in changes)
        return [self._rng.choice(shared) for key in servers if (shared := self._shared_by(key))]

    def keep(self, changes: list[Change]) -> None:
        for key, expert, takes in changes:
            (self.held[key].append if takes else self.held[key].remove)(expert)
            self._free[key] += self._hosts[key].sizes.get(expert, 0) * (-1 if takes else 1)
        self._shared.clear()

    def _takes(self, key: str, expert: str, free: dict[str, int]) -> bool:
        sizes = self._hosts[key].sizes
        free[key] -= sizes.get(expert, 0)
        return expert in sizes and key not in self.flow.shares[expert]

    def _evict(self, key: str, shared: bool, changes: list[Change], free: dict[str, int]) -> str | None:
        if not (experts := (shared and self._shared_by(key)) or self.held[key]):
            return None
        expert = self._rng.choice(experts)
        if any(expert == changed for _, changed, _ in changes):  # or its last two replicas could both go
            return None
        changes.append((key, expert, False))
        free[key] += self._hosts[key].sizes.get(expert, 0)
        return expert

    def _shared_by(self, key: str) -> list[str]:
        if key not in self._shared:
            self._shared[key] = [expert for expert in self.held[key] if len(self.flow.shares[expert]) > 1]
        return self._shared[key]
