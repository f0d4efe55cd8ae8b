"""Which servers a client on this machine would leave out because they would slow it down, and why."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from experts.swarm.records import ReplicaRecord

_SLOWER = 3.0  # times: servers' own timings of like devices can differ by two
_SLOWER_S = 0.001  # and by this much, below which the call itself is most of the cost
_FARTHER_S = 0.005  # than the nearest: less may be a busy host's noise
_AT_ONCE = 4  # experts of one token that a server takes in turn: 8 on two servers
_NOTE = "clients here leave it out of small calls, such as decoding, while the other servers keep up: "


def laggards(serving: Iterable[ReplicaRecord], distances_s: Mapping[str, float]) -> dict[str, str]:
    """A note for each, by server id. One that alone has some expert is needed, and so never among them."""
    pools: dict[tuple[str, str], list[ReplicaRecord]] = defaultdict(list)
    for record in serving:
        pools[record.uid, record.identity].append(record)

    def call_s(record: ReplicaRecord) -> float:
        return distances_s.get(record.id, 0.0) + _row_s(record)

    rivals: dict[str, list[tuple[ReplicaRecord, ReplicaRecord | None]]] = defaultdict(list)
    for pool in pools.values():
        best = sorted((record for record in pool if record.capacity), key=call_s)[:2]
        for record in pool:
            rivals[record.id].append((record, next((one for one in best if one is not record), None)))
    notes = {}
    for server, pairs in rivals.items():
        own, others = [one for one, _ in pairs], [other for _, other in pairs if other]
        if len(others) == len(own) and (why := _why(own, others, distances_s)):
            notes[server] = _NOTE + why
    return notes


def _why(own: list[ReplicaRecord], others: list[ReplicaRecord], distances_s: Mapping[str, float]) -> str:
    """`others` has the best other replica of each of a server's `own`."""
    own_s, others_s = (sum(map(_row_s, records)) for records in (own, others))
    farther_s = distances_s.get(own[0].id, 0.0) - max(distances_s.get(one.id, 0.0) for one in others)
    if own[0].unit == "tokens":  # a token passes all of its blocks, in one request
        lost_s = farther_s + own_s - others_s
    else:  # it would help if it finished one expert before another server had finished its several
        lost_s = farther_s + (own_s - others_s * min(len(own), _AT_ONCE)) / len(own)
    reasons = []
    if own_s > _SLOWER * others_s and own_s - others_s > _SLOWER_S * len(own):
        reasons.append(f"it is {own_s / others_s:,.0f} times slower")
    if farther_s > _FARTHER_S:
        reasons.append(f"it is {farther_s * 1000:,.0f} ms farther away")
    return ", and ".join(reasons) if lost_s > 0 else ""


def _row_s(record: ReplicaRecord) -> float:
    """Within bounds, since a record may hold any finite number."""
    return min(max(record.fixed_s + 1 / record.capacity, 1e-9), 1e9) if record.capacity else 0.0
