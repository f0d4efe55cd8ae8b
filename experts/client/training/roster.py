"""What the coordinator knows about one pool, and the decisions that follow from that alone."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from experts.wire.messages import Version

MIN_MEMBERS = 2  # nobody is put on standby below this: one crash would then lose the weights
_SLOW_LINK_S = 0.25  # per commit. Less than this is cheap for one more copy of the weights
_SLOWER = 2.0  # times the slowest other member's link: below that it is not the bottleneck


@dataclass
class Roster:
    version: Version = field(default_factory=Version)
    base: Version | None = None  # where this trainer found the pool; None once it has loaded a state
    members: set[str] = field(default_factory=set)  # at `version`, and part of the next commit
    summed: Version | None = None  # the open commit, once every member holds its sum
    attempts: list[Version] = field(default_factory=list)  # of the open commit: any may have been applied
    settled: bool = True  # no APPLY or LOAD is unaccounted for
    loaded: bool = False  # `version` comes straight from a load
    must_copy: set[str] = field(default_factory=set)
    standby: dict[str, str] = field(default_factory=dict)  # and why
    shunned_until: dict[str, float] = field(default_factory=dict)
    reports: dict[str, dict[str, Any]] = field(default_factory=dict)  # each replica's latest figures
    audited: Version | None = None

    def offer(self, version: Version) -> None:
        """Call it before an APPLY goes out."""
        self.attempts.append(version)
        self.settled = False

    def move_to(self, version: Version, members: set[str]) -> None:
        self.version, self.members = version, members
        self.summed, self.attempts, self.settled, self.loaded = None, [], True, False

    def candidates(self, reachable: Iterable[str], now: float) -> list[str]:
        """Who may join. Standbys come back when members are few, and everyone when none is left."""
        if len(self.members) < MIN_MEMBERS:
            self.standby = {}
        shunned = {key for key, until in self.shunned_until.items() if now < until and self.members}
        left_out = self.members | self.standby.keys() | shunned
        return [key for key in reachable if key not in left_out]

    def pardon(self, replica_ids: Iterable[str]) -> None:
        for key in replica_ids:
            self.shunned_until.pop(key, None)

    def report(self, replica_id: str, answer: Mapping[str, Any]) -> None:
        figures = {key: answer[key] for key in ("version", "link_s", "copy_s", "audit") if key in answer}
        self.reports.setdefault(replica_id, {}).update(figures)

    def forget_all_but(self, published: set[str]) -> None:
        self.must_copy &= published
        for table in (self.standby, self.shunned_until, self.reports):
            for key in table.keys() - published:
                del table[key]

    def drifted(self) -> set[str]:
        """Members whose checksum differs from most others', once all have audited the same version."""
        audits = {key: self.reports.get(key, {}).get("audit") for key in sorted(self.members)}
        versions = {audit[0] if audit else None for audit in audits.values()}
        if len(versions) != 1 or versions <= {None, self.audited}:
            return set()
        (self.audited,) = versions
        ((usual, _),) = Counter(audits.values()).most_common(1)
        return {key for key, audit in audits.items() if audit != usual}

    def choose_standbys(self, rates: Mapping[str, float], rows: int) -> None:
        """Leaves out the replicas whose link adds more to a commit than their device saves in a step.

        `rates` are rows per second of forward and backward together, or 0 if unknown.
        """
        commit_s = {key: 2 * self.reports.get(key, {}).get("link_s", 0.0) for key in rates}
        kept = sorted(rates, key=lambda key: commit_s[key])
        standby = {}
        while kept and len(self.members.intersection(kept[:-1])) >= MIN_MEMBERS:
            slowest = kept.pop()
            extra_s, rest = commit_s[slowest] - commit_s[kept[-1]], sum(rates[key] for key in kept)
            saved_s = rows / rest - rows / (rest + rates[slowest]) if rest else 0.0
            if extra_s <= max(saved_s, _SLOW_LINK_S) or commit_s[slowest] < _SLOWER * commit_s[kept[-1]]:
                break
            standby[slowest] = (
                f"its link adds {extra_s:.2g} s to a commit, and it would save {saved_s:.2g} s a step"
            )
        self.standby = standby
        self.members -= standby.keys()
