"""How demand spreads over a placement when clients level the servers, and what a change to it would gain."""

from collections.abc import Collection, Mapping, Sequence

_SWEEPS = 30  # most placements settle in five; a chain of servers takes longer
_SETTLED = 1e-6  # of the strain: levels are then right to a fraction of a percent

Change = tuple[str, str, bool]  # a server, an expert, and whether it then hosts it


class Flow:
    """A server's level is its load over its speed: the share of time that it is busy."""

    def __init__(
        self, speeds: Mapping[str, float], hosted: Mapping[str, Collection[str]], demand: Mapping[str, float]
    ) -> None:
        self.speeds, self.demand = speeds, demand
        self.loads = dict.fromkeys(speeds, 0.0)
        self.shares: dict[str, dict[str, float]] = {}  # by expert, then by each server that hosts it
        for server in sorted(hosted):
            for expert in sorted(hosted[server]):
                self.shares.setdefault(expert, {})[server] = 0.0
        for expert, shares in self.shares.items():
            self._pour(expert, list(shares))
        self.settle(_SWEEPS)

    def level(self, server: str) -> float:
        return self.loads[server] / self.speeds[server]

    def strain(self) -> float:
        """Least when all levels are equal. Unlike the top level, it falls with every useful move."""
        return sum(load * load / self.speeds[server] for server, load in self.loads.items())

    def settle(self, sweeps: int) -> None:
        shared = [e for e, shares in self.shares.items() if len(shares) > 1 and self.demand.get(e)]
        for _ in range(sweeps):
            before = self.strain()
            for expert in shared:
                self._pour(expert, list(self.shares[expert]))
            if before - self.strain() <= _SETTLED * before:
                break

    def apply(self, changes: Sequence[Change]) -> None:
        """Spreads only the experts that change. None of them may be left without a server."""
        holders = {expert: list(self.shares.get(expert, ())) for _, expert, _ in changes}
        for server, expert, hosts in changes:
            (holders[expert].append if hosts else holders[expert].remove)(server)
        for expert, servers in [*holders.items()] * 2:
            self._pour(expert, servers)

    def gain(self, changes: Sequence[Change]) -> float:
        """The strain that `changes` would take away, at least."""
        loads, before = dict(self.loads), self.strain()
        shares = {expert: self.shares[expert] for _, expert, _ in changes}
        self.apply(changes)
        after, self.loads = self.strain(), loads
        self.shares.update(shares)
        return before - after

    def _pour(self, expert: str, servers: list[str]) -> None:
        """Takes the expert's demand off, and fills the lowest of `servers` with it."""
        loads, speeds = self.loads, self.speeds
        for server, share in self.shares.get(expert, {}).items():
            loads[server] -= share
        total, speed, level = self.demand.get(expert, 0.0), 0.0, 0.0
        shares = self.shares[expert] = dict.fromkeys(servers, 0.0)
        if not total:
            return
        for server in sorted(servers, key=self.level):
            if speed and self.level(server) >= level:
                break
            total, speed = total + loads[server], speed + speeds[server]
            level = total / speed
        for server in servers:
            shares[server] = max(0.0, level * speeds[server] - loads[server])
            loads[server] += shares[server]
