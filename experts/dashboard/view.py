"""What the page and the terminal show, as plain values: a pure function of a snapshot."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from experts.dashboard.snapshot import GONE, HUNG, SAMPLE_S, SERVING, UNREACHABLE, ReplicaStatus, Snapshot
from experts.hosts import with_port
from experts.swarm.records import natural, prefix_of

MAX_APART = 4  # a group with more pools than this shows those on the same servers as one
MAX_CELLS = 1024  # past this index a whole gap is one cell, so that `ffn.999999999` costs nothing

Pools = dict[str, list[ReplicaStatus]]

Run = tuple[str, int, int]  # a prefix, and the indices from the first number up to before the second

_INDEX = re.compile(r"0|[1-9][0-9]{0,8}")
_LAYER = re.compile(r"(?<=\.)[0-9]+\.\Z")


@dataclass(frozen=True)
class ReplicaView:
    """One server's part in a span."""

    server: str
    host: str
    address: str
    device: str
    state: str
    note: str
    slows: str
    train: str
    identity: str  # "" in a span of several pools
    capacity: float | None  # for one pool: a server's replicas share its device
    demand: float
    load: float | None
    work_share: float | None  # None while the span is idle
    capacity_share: float | None  # None unless it serves and is measured


@dataclass(frozen=True)
class PoolView:
    """One pool, or several that have the same servers in the same states."""

    name: str
    pools: list[str]
    serving: int
    demand: float
    unit: str
    mixed: bool  # the replicas of one pool differ in identity, and a client uses only one kind
    replicas: list[ReplicaView]


@dataclass(frozen=True)
class Cell:
    uid: str
    count: int = 1  # of experts; more only for a long gap
    seen: bool = False
    serving: int = 0
    ailing: int = 0  # replicas in any other state
    demand: float = 0.0


@dataclass(frozen=True)
class Strip:
    prefix: str
    cells: list[Cell]


@dataclass(frozen=True)
class Group:
    """The pools of one prefix, or of all layers of one model."""

    name: str
    total: int  # up to the highest index that was seen: no record tells how many a model has
    served: int
    unserved: list[str]
    strips: list[Strip]
    spans: list[PoolView]


@dataclass(frozen=True)
class View:
    groups: list[Group]
    servers: dict[str, int]  # how many are "up", hung, unreachable and gone
    loads: dict[str, list[int | None]]  # by server: percent, oldest first
    sample_s: float
    error: str


def view_of(snapshot: Snapshot) -> View:
    families: dict[str, dict[str, Pools]] = {}
    for uid in sorted(snapshot.pools, key=natural):
        prefix = prefix_of(uid)
        families.setdefault(_family_of(prefix), {}).setdefault(prefix, {})[uid] = snapshot.pools[uid]
    states: dict[str, set[str]] = {}
    for status in (status for pool in snapshot.pools.values() for status in pool):
        states.setdefault(status.record.id, set()).add(status.state)
    worst = [GONE if of == {GONE} else min(of & {HUNG, UNREACHABLE}, default="up") for of in states.values()]
    return View(
        groups=[_group(family, by_prefix) for family, by_prefix in families.items()],
        servers={state: worst.count(state) for state in ("up", HUNG, UNREACHABLE, GONE)},
        loads={
            server_id: [None if load is None else _percent(load) for load in loads]
            for server_id, loads in snapshot.loads.items()
        },
        sample_s=SAMPLE_S,
        error=snapshot.error,
    )


def pool_view(name: str, pools: Pools) -> PoolView:
    """Of pools that list the same servers in the same order."""
    servers = sorted(zip(*pools.values(), strict=True), key=lambda of: natural(of[0].record.hostname))
    demands = [sum(_demand(status) for status in server) for server in servers]
    capacities = [_mean_capacity(server) for server in servers]
    usable = [
        (c or 0.0) * (server[0].state == SERVING) for c, server in zip(capacities, servers, strict=True)
    ]
    all_demand, all_usable = sum(demands), sum(usable)
    replicas = []
    for (first, *_), demand, capacity, offered in zip(servers, demands, capacities, usable, strict=True):
        record, gone = first.record, first.state == GONE
        replicas.append(
            ReplicaView(
                server=record.id,
                host=record.hostname or record.address[0],
                address=with_port(*record.address) if record.address[0] else "through libp2p",
                device=record.device,
                state=first.state,
                note=first.note,
                slows=first.slows,
                train="frozen" if record.train == "frozen" else f"{record.train}, step {record.version[-1]}",
                identity=record.identity[:8] if len(pools) == 1 else "",
                capacity=capacity,
                demand=demand,
                load=None if gone else _percent(record.load) / 100,
                work_share=demand / all_demand if all_demand and not gone else None,
                capacity_share=offered / all_usable if offered else None,
            )
        )
    unit = servers[0][0].record.unit if servers else "rows"
    typical = next(iter(pools.values()))
    return PoolView(name, list(pools), _serving(typical), all_demand, unit, _mixed(typical), replicas)


def _group(family: str, by_prefix: dict[str, Pools]) -> Group:
    strips = [Strip(prefix, list(_cells(prefix, pools))) for prefix, pools in by_prefix.items()]
    cells = [cell for strip in strips for cell in strip.cells]
    pools = {uid: pool for some in by_prefix.values() for uid, pool in some.items()}
    alike: dict[object, list[str]] = {}
    for uid, pool in pools.items():
        if pool:
            kind = (_mixed(pool), *((status.record.id, status.state) for status in pool))
            apart = len(pools) <= MAX_APART or _index_of(uid) is None
            alike.setdefault(uid if apart else kind, []).append(uid)

    empty = [(cell, _index_of(cell.uid)) for cell in cells if not cell.serving]
    holes = _joined((prefix_of(cell.uid), at, at + cell.count) for cell, at in empty if at is not None)
    return Group(
        name=family if len(strips) > 1 else strips[0].prefix,
        total=sum(cell.count for cell in cells),
        served=sum(cell.serving > 0 for cell in cells),
        unserved=_written(holes, by_prefix) + [cell.uid for cell, at in empty if at is None],
        strips=strips,
        spans=[
            pool_view(_title(uids, by_prefix), {uid: pools[uid] for uid in uids}) for uids in alike.values()
        ],
    )


def _title(uids: list[str], prefixes: Collection[str]) -> str:
    first, *others = _written(_runs_of(uids), prefixes) or uids
    return f"{first}, ..." if others else first


def _cells(prefix: str, pools: Pools) -> Iterator[Cell]:
    expected = 0
    for uid, pool in pools.items():
        if (index := _index_of(uid)) is not None:
            if index <= MAX_CELLS:
                yield from (Cell(f"{prefix}{missing}") for missing in range(expected, index))
            elif index > expected:
                yield Cell(f"{prefix}{expected}", index - expected)
            expected = index + 1
        serving = _serving(pool)
        yield Cell(uid, 1, True, serving, len(pool) - serving, round(sum(map(_demand, pool)), 2))


def _serving(pool: Sequence[ReplicaStatus]) -> int:
    return sum(status.state == SERVING for status in pool)


def _mixed(pool: Sequence[ReplicaStatus]) -> bool:
    return len({status.record.identity for status in pool if status.state == SERVING}) > 1


def _demand(status: ReplicaStatus) -> float:
    return fmean(map(_sane, status.demands))


def _mean_capacity(server: Sequence[ReplicaStatus]) -> float | None:
    measured = [_sane(status.record.capacity) for status in server if status.record.capacity]
    return fmean(measured) if measured else None


def _sane(rows_per_s: float) -> float:
    """A record may hold any finite number, but their sums must stay finite too."""
    return min(rows_per_s, 1e15)


def _percent(load: float) -> int:
    return round(100 * min(load, 1.0))


def _index_of(uid: str) -> int | None:
    """None for a name that no client would ask for, such as `ffn.07`."""
    digits = uid[len(prefix_of(uid)) :]
    return int(digits) if _INDEX.fullmatch(digits) else None


def _family_of(prefix: str) -> str:
    """`model.*.` for `model.3.`: the layers of a mixture of experts belong together."""
    return _LAYER.sub("*.", prefix)


def _runs_of(uids: Iterable[str]) -> list[Run]:
    """Of names that have an index, in their natural order."""
    return _joined(
        (prefix_of(uid), index, index + 1) for uid in uids if (index := _index_of(uid)) is not None
    )


def _joined(runs: Iterable[Run]) -> list[Run]:
    result: list[Run] = []
    for prefix, start, stop in runs:
        if result and result[-1][0] == prefix and result[-1][2] == start:
            start = result.pop()[1]
        result.append((prefix, start, stop))
    return result


def _written(runs: Iterable[Run], prefixes: Collection[str]) -> list[str]:
    """As `experts serve` takes them: `ffn.3`, `ffn.0:8`. A run that all `prefixes` have gets a `*`."""
    having: dict[tuple[int, int], list[str]] = {}
    for prefix, start, stop in runs:
        having.setdefault((start, stop), []).append(prefix)
    return [
        f"{prefix}{start}" if stop == start + 1 else f"{prefix}{start}:{stop}"
        for (start, stop), some in having.items()
        for prefix in ([_family_of(some[0])] if len(some) == len(prefixes) > 1 else some)
    ]
