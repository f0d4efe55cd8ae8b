"""What the page and the terminal show, as plain values: a pure function of a snapshot."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from experts.dashboard.sizes import family_of
from experts.dashboard.snapshot import (
    GONE,
    HUNG,
    SAMPLE_S,
    SERVING,
    STALE_S,
    UNLISTED,
    UNREACHABLE,
    ReplicaStatus,
    Snapshot,
    usable,
)
from experts.hosts import with_port
from experts.swarm.records import LEFT_OUT, ReplicaRecord, index_of, natural, prefix_of

MAX_APART = 4  # a group with more pools than this shows those on the same servers as one
MAX_CELLS = 1024  # past this index a whole gap is one cell, so that `ffn.999999999` costs nothing

Pools = dict[str, list[ReplicaStatus]]

Run = tuple[str, int, int]  # a prefix, and the indices from the first number up to before the second

_SERVER_STATES = (HUNG, UNREACHABLE, UNLISTED, "up", GONE)  # a server has the first that a replica has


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
    demand: float | None  # this and the load are None while they are not measured
    load: float | None
    work_share: float | None  # None while the span is idle
    capacity_share: float | None  # None unless it serves and is measured


@dataclass(frozen=True)
class ServerView:
    server: str
    host: str
    address: str
    device: str
    state: str
    left_out: list[str]  # its replicas that are
    memory_bytes: int
    memory_used_bytes: int | None  # None while it is not measured


@dataclass(frozen=True)
class PoolView:
    """One pool, or several that have the same servers in the same states."""

    name: str
    pools: list[str]
    serving: int
    usable: int  # those of them that can stand in for each other
    demand: float | None
    unit: str
    mixed: bool  # the replicas of one pool differ in identity, and a client uses only one kind
    replicas: list[ReplicaView]


@dataclass(frozen=True)
class Cell:
    uid: str
    count: int = 1  # of experts; more only for a long gap
    seen: bool = False
    serving: int = 0  # of one identity
    ailing: int = 0  # replicas that are in another state, or of another identity
    demand: float = 0.0


@dataclass(frozen=True)
class Strip:
    prefix: str
    cells: list[Cell]


@dataclass(frozen=True)
class Group:
    """The pools of one prefix, or of all layers of one model."""

    name: str
    total: int
    sized: bool  # records tell the total; otherwise it goes up to the highest index that was seen
    served: int
    unserved: list[str]
    strips: list[Strip]
    spans: list[PoolView]


@dataclass(frozen=True)
class View:
    groups: list[Group]
    servers: dict[str, int]  # how many are "up", hung, unreachable, unlisted and gone
    hosts: list[ServerView]
    loads: dict[str, list[int | None]]  # by server: percent, oldest first
    sample_s: float
    error: str
    age_s: float
    stale: bool
    lost_entry_points: list[str]


def view_of(snapshot: Snapshot) -> View:
    families: dict[str, dict[str, Pools]] = {}
    for prefix in sorted({*map(prefix_of, snapshot.pools), *snapshot.sizes}, key=natural):
        families.setdefault(family_of(prefix), {})[prefix] = {}
    by_prefix = {prefix: pools for family in families.values() for prefix, pools in family.items()}
    by_server: dict[str, list[ReplicaStatus]] = {}
    for uid in sorted(snapshot.pools, key=natural):
        by_prefix[prefix_of(uid)][uid] = snapshot.pools[uid]
        for status in snapshot.pools[uid]:
            by_server.setdefault(status.record.id, []).append(status)
    hosts = sorted(map(_server_view, by_server.values()), key=lambda one: (natural(one.host), one.server))
    states = [one.state for one in hosts]
    return View(
        groups=[_group(family, prefixes, snapshot.sizes) for family, prefixes in families.items()],
        servers={state: states.count(state) for state in ("up", *_SERVER_STATES)},
        hosts=hosts,
        loads={
            server_id: [None if load is None else _percent(load) for load in loads]
            for server_id, loads in snapshot.loads.items()
        },
        sample_s=SAMPLE_S,
        error=snapshot.error,
        age_s=snapshot.age_s,
        stale=bool(snapshot.error) or snapshot.age_s > STALE_S,
        lost_entry_points=[address for address, answers in snapshot.entry_points.items() if not answers],
    )


def pool_view(name: str, pools: Pools) -> PoolView:
    """Of pools that list the same servers in the same order."""
    servers = sorted(zip(*pools.values(), strict=True), key=lambda of: natural(of[0].record.hostname))
    demands = [sum(_demand(status) for status in server) for server in servers]
    capacities = [_mean_capacity(server) for server in servers]
    offers = [(c or 0.0) * server[0].serves for c, server in zip(capacities, servers, strict=True)]
    all_demand, all_offered = sum(demands), sum(offers)
    replicas = []
    for (first, *_), demand, capacity, offered in zip(servers, demands, capacities, offers, strict=True):
        record, measured = first.record, first.measured
        replicas.append(
            ReplicaView(
                server=record.id,
                host=record.hostname or record.address[0],
                address=_address(record),
                device=record.device,
                state=first.state,
                note=first.note,
                slows=first.slows,
                train="frozen" if record.train == "frozen" else f"{record.train}, step {record.version[-1]}",
                identity=record.identity[:8] if len(pools) == 1 else "",
                capacity=capacity,
                demand=demand if measured else None,
                load=_percent(record.load) / 100 if measured else None,
                work_share=demand / all_demand if all_demand and measured else None,
                capacity_share=offered / all_offered if offered else None,
            )
        )
    unit = servers[0][0].record.unit if servers else "rows"
    typical = next(iter(pools.values()))
    serving = sum(status.serves for status in typical)
    known = all_demand if any(status.measured for status in typical) else None
    return PoolView(name, list(pools), serving, usable(typical), known, unit, _mixed(typical), replicas)


def _server_view(statuses: list[ReplicaStatus]) -> ServerView:
    states = {one.state if one.state in _SERVER_STATES else "up" for one in statuses}
    latest = max(statuses, key=lambda status: status.listed_at)
    record = latest.record
    return ServerView(
        server=record.id,
        host=record.hostname or record.address[0],
        address=_address(record),
        device=record.device,
        state=min(states, key=_SERVER_STATES.index),
        left_out=[one.record.uid for one in statuses if one.state == LEFT_OUT],
        memory_bytes=record.memory_bytes,
        memory_used_bytes=record.memory_used_bytes if latest.measured else None,
    )


def _address(record: ReplicaRecord) -> str:
    return with_port(*record.address) if record.address[0] else "through libp2p"


def _group(family: str, by_prefix: dict[str, Pools], sizes: dict[str, int]) -> Group:
    strips = [Strip(key, list(_cells(key, pools, sizes.get(key, 0)))) for key, pools in by_prefix.items()]
    cells = [cell for strip in strips for cell in strip.cells]
    pools = {uid: pool for some in by_prefix.values() for uid, pool in some.items()}
    alike: dict[object, list[str]] = {}
    for uid, pool in pools.items():
        if pool:
            kind = (_mixed(pool), usable(pool), *((status.record.id, status.state) for status in pool))
            apart = len(pools) <= MAX_APART or index_of(uid) is None
            alike.setdefault(uid if apart else kind, []).append(uid)

    empty = [(cell, index_of(cell.uid)) for cell in cells if not cell.serving]
    holes = _joined((prefix_of(cell.uid), at, at + cell.count) for cell, at in empty if at is not None)
    return Group(
        name=family if len(strips) > 1 else strips[0].prefix,
        total=sum(cell.count for cell in cells),
        sized=by_prefix.keys() <= sizes.keys(),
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


def _cells(prefix: str, pools: Pools, size: int) -> Iterator[Cell]:
    expected = 0
    for uid, pool in pools.items():
        if (index := index_of(uid)) is not None:
            yield from _gap(prefix, expected, index)
            expected = index + 1
        serving = usable(pool)
        ailing = len(pool) - min(serving, sum(status.state == SERVING for status in pool))
        yield Cell(uid, 1, True, serving, ailing, round(sum(map(_demand, pool)), 2))
    yield from _gap(prefix, expected, size)


def _gap(prefix: str, start: int, stop: int) -> list[Cell]:
    if stop <= MAX_CELLS:
        return [Cell(f"{prefix}{index}") for index in range(start, stop)]
    return [Cell(f"{prefix}{start}", stop - start)] * (stop > start)


def _mixed(pool: Sequence[ReplicaStatus]) -> bool:
    return len({status.record.identity for status in pool if status.serves}) > 1


def _demand(status: ReplicaStatus) -> float:
    return fmean(map(_sane, status.demands)) if status.measured else 0.0


def _mean_capacity(server: Sequence[ReplicaStatus]) -> float | None:
    measured = [_sane(status.record.capacity) for status in server if status.record.capacity]
    return fmean(measured) if measured else None


def _sane(rows_per_s: float) -> float:
    """A record may hold any finite number, but their sums must stay finite too."""
    return min(rows_per_s, 1e15)


def _percent(load: float) -> int:
    return round(100 * min(load, 1.0))


def _runs_of(uids: Iterable[str]) -> list[Run]:
    """Of names that have an index, in their natural order."""
    return _joined((prefix_of(uid), index, index + 1) for uid in uids if (index := index_of(uid)) is not None)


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
        for prefix in ([family_of(some[0])] if len(some) == len(prefixes) > 1 else some)
    ]
