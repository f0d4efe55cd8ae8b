"""How demand spreads over a placement when clients level the servers, and what a change to it would gain."""

from collections.abc import Collection, Iterable, Mapping, Sequence

_SWEEPS = 30  # most placements settle in five; a chain of servers takes longer
_SETTLED = 1e-5  # of the strain: levels are then right to a fraction of a percent
_POWER = 16  # lower powers let one slow server stay well above the rest

Change = tuple[str, str, bool]  # a server, an expert, and whether it then hosts it
Undo = tuple[dict[str, float], dict[str, dict[str, float]]]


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
        self._settle()

    def level(self, server: str) -> float:
        return self.loads[server] / self.speeds[server]

    def top(self) -> float:
        return max(map(self.level, self.speeds))

    def strain(self) -> float:
        """Close to the top level, but it also falls when the second busiest server is relieved."""
        powers = sum([(load / self.speeds[server]) ** _POWER for server, load in self.loads.items()])
        return float((powers / len(self.loads)) ** (1 / _POWER))

    def apply(self, changes: Sequence[Change], also: Iterable[str] = ()) -> Undo:
        """Spreads only the experts that change, and `also`. None of them may be left without a server."""
        shares = {expert: self.shares[expert] for expert in [*(expert for _, expert, _ in changes), *also]}
        undo, holders = (dict(self.loads), shares), {expert: list(held) for expert, held in shares.items()}
        for server, expert, hosts in changes:
            (holders[expert].append if hosts else holders[expert].remove)(server)
        # Those with one server have no choice, so they go first and the others flow around them.
        for expert in sorted(holders, key=lambda expert: len(holders[expert])):
            self._pour(expert, holders[expert])
        return undo

    def revert(self, undo: Undo) -> None:
        self.loads, shares = undo
        self.shares.update(shares)

    def _settle(self) -> None:
        shared = [e for e, shares in self.shares.items() if len(shares) > 1 and self.demand.get(e)]
        for _ in range(_SWEEPS):
            before = self.strain()
            for expert in shared:
                self._pour(expert, list(self.shares[expert]))
            if abs(before - self.strain()) <= _SETTLED * before:
                break

    def _pour(self, expert: str, servers: list[str]) -> None:
        """Takes the expert's demand off, and fills the lowest of `servers` with it."""
        loads, speeds = self.loads, self.speeds
        for server, share in self.shares[expert].items():
            loads[server] -= share
        total, speed, level = self.demand.get(expert, 0.0), 0.0, 0.0
        if len(servers) == 1:
            self.shares[expert] = {servers[0]: total}
            loads[servers[0]] += total
            return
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
