"""When a request would be done on a replica, given what is booked there. Nothing here changes any state."""

import math
from collections.abc import Container, Sequence

from balancer.measure import Replica
from balancer.split import PART_S, Lane
from balancer.values import Quote, Work

_TIE = 0.97  # replicas this close take turns, which keeps their estimates fresh
_OWED_WEIGHT = 0.5  # an owed backward may come before this request, or long after it
_BUSY_PRICE = 20.0  # a part on a busy replica must gain this many fixed costs, so under 5% is wasted
_RESTING_S = 10.0  # added to the quote of a replica that has failed lately, so that it is the last resort
_MAX_LOAD = 0.75  # a quote grows at most fourfold with load, some of which is our own


def soonest(
    replicas: Sequence[Replica], work: Work, now: float, avoid: Container[str], pressure: float
) -> Replica | None:
    """The healthy replica that would finish first. Every call passes here, so `Device.wait_s` is inlined."""
    rows, nbytes, forward, backward, owes_backward = work
    backward = backward or owes_backward
    best, best_s = None, math.inf
    for replica in replicas:
        score_s = replica.fixed_s + rows * replica.row_s
        if backward:
            score_s = score_s * forward + replica.fixed_s + rows * replica.row_s * replica.backward_ratio
        if score_s >= best_s:
            continue
        device = replica.device
        wait_s = device.latency_s
        if device.calls:
            queue_s = device.due_at - now
            if queue_s < 0:
                wait_s -= queue_s
            elif queue_s > wait_s:
                wait_s += (queue_s - wait_s) * pressure
            wait_s *= replica.caution
        score_s += wait_s + device.owed_s + nbytes * device.byte_s
        if score_s < best_s and replica.out_until <= now and replica.id not in avoid:
            best, best_s = replica, score_s * _TIE
    return best


def lane(replica: Replica, work: Work, now: float, crowded: bool) -> Lane:
    """For a part of a split call. `crowded` says that other clients use the pool."""
    device = replica.device
    backward = work.backward or work.owes_backward
    passes, trips = work.forward + backward, 1 + work.owes_backward
    others_s = device.others_s if crowded else 0.0
    wait_s = device.wait_s(now) * replica.caution + others_s + device.owed_s
    start_s = wait_s + passes * replica.fixed_s + (trips - 1) * device.latency_s
    row_s = replica.row_s * (work.forward + backward * replica.backward_ratio)
    price_s = passes * PART_S
    if device.calls or crowded:
        price_s = _BUSY_PRICE * passes * (PART_S + replica.fixed_s) + wait_s - device.latency_s
    return Lane(
        start_s,
        row_s + trips * work.nbytes / work.rows * device.byte_s,
        price_s,
        passes * replica.fixed_s,
    )


def quote(replica: Replica, work: Work, now: float) -> Quote:
    """For one block of a chain."""
    device, slowdown = replica.device, crowding(replica)
    hop_s = device.wait_s(now) + device.owed_s * _OWED_WEIGHT + work.nbytes * device.byte_s
    hop_s += _RESTING_S if replica.out_until > now else 0.0
    fixed_s = (work.forward + work.backward) * replica.fixed_s
    return Quote(hop_s, fixed_s * slowdown, (replica.cost_s(work) - fixed_s) * slowdown)


def debt_s(replica: Replica, work: Work) -> float:
    """What the backward that will follow `work` adds to later requests' wait."""
    return _OWED_WEIGHT * (replica.fixed_s + work.rows * replica.row_s * replica.backward_ratio)


def crowding(replica: Replica) -> float:
    return 1 / (1 - min(replica.load, _MAX_LOAD))
