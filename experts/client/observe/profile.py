"""`experts.profile()`: where a step's time went, and what held it up."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from experts.client.observe import stopwatch
from experts.client.observe.stopwatch import CLIENT, LOCAL, STAGES
from experts.errors import UsageError
from experts.swarm.records import natural

_MAX_LINES = 16  # past this the table has a line for each server

_ADVICE = {
    "local": "This process's own work takes longest, so more replicas would not help.",
    "copy": "Tensors are copied to and from the host: send fewer bytes, or a narrower dtype.",
    "wire": "Send fewer and larger calls, or a narrower dtype, or move closer to the servers.",
    "queue": "Calls wait for a device: add replicas.",
    "compute": "Use faster devices, or add replicas: with --rowwise, one call is split over them.",
    "replay": "Work is done twice: look for failing servers, or raise --graph-bytes.",
    "commit": "Take more rows for each step, or use fewer replicas.",
}


class ReplicaTimes(NamedTuple):
    """`expert` and `server` are empty for what the client did for no one replica."""

    expert: str
    server: str
    rows: float  # of forwards
    copy_s: float
    wire_s: float
    queue_s: float
    compute_s: float
    replay_s: float
    commit_s: float


class Bottleneck(NamedTuple):
    stage: str  # a column, or "local"
    share: float  # of the wall time
    server: str  # that had the most of it; empty for the client itself


class Profile:
    """Print it. When its block has ended it has `wall_s`, `local_s`, `replicas` and `bottleneck`."""

    wall_s: float
    local_s: float  # with no request, copy or commit under way
    replicas: list[ReplicaTimes]
    bottleneck: Bottleneck

    def __enter__(self) -> "Profile":
        if stopwatch.running:
            raise UsageError("a profile is already open in this process, and it covers every thread")
        self._watch = stopwatch.running = stopwatch.Stopwatch()
        return self

    def __exit__(self, *error: object) -> None:
        stopwatch.running = None
        self._watch.stop()
        seconds, waited_s = self._watch.timeline.seconds, self._watch.timeline.waited_s
        self.wall_s, self.local_s = self._watch.timeline.wall_s, seconds[LOCAL]
        keys = {key for key, stage in seconds if stage in STAGES}
        self.replicas = [
            ReplicaTimes(*key, self._watch.rows[key], *(seconds[key, stage] for stage in STAGES))
            for key in sorted(keys, key=lambda key: (key == CLIENT, natural(key[0]), key))
        ]
        by_stage: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
        for ((_, server), stage), own_s in waited_s.items():
            by_stage[stage][server] += own_s
        stage, servers = max(by_stage.items(), key=lambda item: sum(item[1].values()), default=("local", {}))
        share = sum(servers.values()) / self.wall_s if self.wall_s else 1.0
        self.bottleneck = Bottleneck(stage, share, max(servers, key=lambda key: servers[key], default=""))

    def __repr__(self) -> str:
        if not hasattr(self, "bottleneck"):
            return "<a profile, to be read when its `with` block has ended>"
        lines = self.replicas if len(self.replicas) <= _MAX_LINES else _by_server(self.replicas)
        cells = [["expert", "server", "rows", *STAGES]] + [
            [one.expert or "(client)", one.server, f"{one.rows:,.0f}", *(f"{s * 1e3:,.2f}" for s in one[3:])]
            for one in lines
        ]
        stage, share, server = self.bottleneck
        where = f", most of all on server {server}" if server else ""
        return "\n".join(
            [
                f"{self.wall_s * 1e3:,.2f} ms, of which {self.local_s * 1e3:,.2f} ms local. In milliseconds:",
                *_align(cells),
                f"Bottleneck: {stage}, {share:.0%} of the time{where}.",
                _ADVICE[stage],
            ]
        )


def profile() -> Profile:
    """`with profile() as p:` times every remote call and commit of this process, and changes no result.

    Raises UsageError within another.
    """
    return Profile()


def _by_server(replicas: Sequence[ReplicaTimes]) -> list[ReplicaTimes]:
    groups: defaultdict[str, list[ReplicaTimes]] = defaultdict(list)
    for one in replicas:
        groups[one.server].append(one)
    return [
        ReplicaTimes(
            own[0].expert + (f" and {len(own) - 1} more" if len(own) > 1 else ""),
            server,
            *map(sum, zip(*(one[2:] for one in own), strict=True)),
        )
        for server, own in groups.items()
    ]


def _align(cells: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.ljust(widths[at]) if at < 2 else cell.rjust(widths[at]) for at, cell in enumerate(line)
        )
        for line in cells
    ]
