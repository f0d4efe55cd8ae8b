"""Which experts each server should host. Values in, values out.

Servers that each improve their own lot herd on one expert, and cannot exchange two. So one of them, the
leader, keeps a target for all (`aim`), and each makes its own way there (`plan`).
"""

import enum
import hashlib
import random
from collections import defaultdict
from collections.abc import Collection, Mapping

from balancer.placement.anneal import anneal
from balancer.placement.load import Flow, Host, Move, Target
from balancer.placement.steps import reachable, step

MARGIN = 0.05  # levels closer than this are equal: measured demand and capacity are no more exact
MIN_GAIN = 0.03  # of the strain: in simulation, noise seldom feigns more, and 5% left swarms short of 90%
MIN_LEVEL = 0.05  # a swarm whose busiest server is idler than this has nothing to gain from a move


def leader(me: str, targets: Mapping[str, Target]) -> str:
    """The lowest id whose target names `me`, among the `targets` that servers publish; else `me` leads."""
    return min([me, *(key for key, target in targets.items() if me in target)])


def aim(
    me: str, hosts: Mapping[str, Host], demand: Mapping[str, float], last: Target, rng: random.Random
) -> Target:
    """The target that `me` sets for itself and the higher ids. It stays as `last` unless a new one pays."""
    now = {key: host.experts for key, host in hosts.items() if host.sizes and key >= me}
    start = last if _under_way(hosts, now, last) and reachable(hosts, last, demand) else now
    flow = _flow(hosts, start, demand)
    mean = sum(flow.loads.values()) / sum(flow.speeds.values())
    if not start or flow.top() <= max(MIN_LEVEL, mean * (1 + MARGIN)):
        return start
    found = anneal(hosts, start, demand, rng)
    pays = _flow(hosts, found, demand).strain() * (1 + MIN_GAIN) < flow.strain()
    return found if pays and reachable(hosts, found, demand) else start


def plan(me: str, hosts: Mapping[str, Host], demand: Mapping[str, float], target: Target) -> Move:
    """The next move of server `me`, one of the live `hosts`. It never drops an expert that no other has."""
    host, holders = hosts[me], defaultdict(list)
    for other in hosts.values():
        for expert in other.experts:
            holders[expert].append(other.speed)

    def need(expert: str) -> tuple[float, int, bytes]:
        speeds = holders.get(expert, [])
        # Each server breaks ties in its own way, so that those who decide at once choose differently.
        draw = hashlib.sha256(f"{me} {expert}".encode()).digest()
        return -demand.get(expert, 0.0) / (sum(speeds) or 1.0), len(speeds), draw

    missing = sorted((expert for expert in host.sizes if expert not in holders), key=need)
    spares = [e for e in host.experts if len(holders[e]) > 1] if missing else []
    move = _take(host, Move([], []), missing, sorted(spares, key=need, reverse=True))
    if not move.add and me in target:
        move = step(hosts, target, demand)[me]
        if host.experts and not target[me] <= host.experts | {*move.add}:
            return move  # memory that this leaves is kept for the next step
    others = host.sizes.keys() & holders.keys() - host.experts - {*move.add}
    return _take(host, move, sorted(others, key=need), [])


def _take(host: Host, move: Move, experts: list[str], spares: list[str]) -> Move:
    """`move`, and then each of `experts` that fits in free memory or in place of the first `spares`."""
    drop, add = list(move.drop), list(move.add)
    free = host.free(host.experts - {*drop} | {*add})
    for expert in experts:
        count, left = host.make_room(expert, free, spares)
        if left >= 0:
            drop, spares, free = drop + spares[:count], spares[count:], left
            add.append(expert)
    return Move(drop, add)


def _under_way(hosts: Mapping[str, Host], now: Target, target: Target) -> bool:
    """Whether `target` is not reached yet, and is still for these servers and the experts that they serve."""
    if target.keys() != now.keys() or all(target[key] <= now[key] for key in now):
        return False
    fixed = [host.experts for key, host in hosts.items() if key not in now]
    return frozenset().union(*fixed, *now.values()) == frozenset().union(*fixed, *target.values())


def _flow(hosts: Mapping[str, Host], target: Target, demand: Mapping[str, float]) -> Flow:
    speeds = {key: hosts[key].speed for key in sorted(hosts)}
    return Flow(speeds, {key: target.get(key, host.experts) for key, host in hosts.items()}, demand)


class Verdict(enum.Enum):
    GO = enum.auto()
    STAY = enum.auto()
    ASK_AGAIN = enum.auto()


def verdict(me: str, keeping: Collection[str], leaving: Collection[str]) -> Verdict:
    """Whether a replica may go, so that servers which decide at once never all drop an expert.

    `me` first marks its replica as leaving, and only then asks the others. It goes only if one of them
    answers that it keeps its own. Whoever marks last therefore finds no such answer, and stays.
    Of two that are both leaving, the lower id stays.
    """
    if not leaving:
        return Verdict.GO if keeping else Verdict.STAY
    # One goes at a time even if a third keeps it, since each planned on the other's staying. Winning the
    # tie is not enough to go: the other may have heard "keeping" from us before we marked.
    return Verdict.ASK_AGAIN if me > max(leaving) else Verdict.STAY
