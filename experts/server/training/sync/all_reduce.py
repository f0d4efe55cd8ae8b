"""Sums a pool's gradients so that every member gets the same bits.

Each member pulls one slice of every other's sum and adds them up, then pulls the others' finished slices.
Of n members each moves 2(n-1)/n of the gradient in, and as much out. Pulls to one server share a request.
A small gradient is not worth slicing: each member pulls the others whole, and adds them in the same order.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from experts.errors import Busy, ExpertsError
from experts.limits import CEILING_S
from experts.server.training.state import Sums, add
from experts.server.training.sync.replica import ReduceRound, SyncReplica
from experts.wire.frames import Header
from experts.wire.messages import Version, not_finite
from experts.wire.tcp import SILENCE_S

_WHOLE_BYTES = 32 << 10  # moving these takes less time than slicing and joining a tensor
_PULL_EXPERTS = 512  # in a request, which keeps it far below a frame's limits

Commands = dict[str, tuple[SyncReplica, Header]]  # by uid: each replica, and what is asked of it
Pull = Callable[[str, dict[str, Header]], dict[str, Sums]]  # a server, and what is asked of each expert


@dataclass
class _ExpertShards:
    replica: SyncReplica
    round: ReduceRound
    members: list[str]
    pieces: dict[str, Sums] = field(default_factory=dict)

    @property
    def slices(self) -> int:
        return 1 if self.replica.train_state.gradient_bytes <= _WHOLE_BYTES else len(self.members)

    def position(self, member: str) -> int:
        return self.members.index(member) % self.slices


class AllReduce:
    """One server's side of a round, for all the experts that it was asked about. `scatter`, then `gather`."""

    def __init__(self, own_id: str, commands: Commands, pull: Pull) -> None:
        self._own_id, self._commands, self._pull = own_id, commands, pull
        self._shares: dict[str, _ExpertShards] = {}
        self._unreachable: str | None = None
        self.byte_s: float | None = None  # in the quickest pull
        for uid, (replica, command) in commands.items():
            with replica.changed:
                round_ = replica.round
                if round_ and round_.version == Version.read(command["next"]) and not round_.started:
                    round_.started = True
                    self._shares[uid] = _ExpertShards(replica, round_, [key for key, _ in command["members"]])

    def scatter(self) -> None:
        for share in self._shares.values():
            share.pieces = {self._own_id: _slice(share.round.own, share.position(self._own_id), share.slices)}
        if self._pull_all("own"):
            for share in self._shares.values():
                shard: Sums = {}
                for member in share.members:
                    shard = add(shard, share.pieces[member])
                share.pieces = {self._own_id: shard}
                with share.replica.changed:
                    share.round.shard = shard
                    share.replica.changed.notify_all()

    def gather(self) -> dict[str, dict[str, Any]]:
        """Each expert's reply."""
        self._pull_all("shard")
        replies: dict[str, dict[str, Any]] = {
            uid: {"reduced": False, "unreachable": self._unreachable} for uid in self._commands
        }
        for uid, share in self._shares.items():
            total = dict(sorted(share.pieces[self._own_id].items()))
            if share.slices > 1:
                total = {
                    slot: torch.cat([share.pieces[key][slot] for key in share.members]) for slot in total
                }
            if (finite := not not_finite(total.values())) and not share.replica.prepare(share.round, total):
                continue
            norms = share.replica.norms(total) if self._commands[uid][1]["norms"] else None
            replies[uid] = {"reduced": True, "finite": finite, "norms": norms}
        return replies

    def abort(self) -> None:
        for share in self._shares.values():
            with share.replica.changed:
                share.round.failed = True
                share.replica.changed.notify_all()
        self._shares = {}

    def _pull_all(self, what: str) -> bool:
        for peer, asks in self._requests(what):
            started = time.monotonic()
            try:
                pulled = self._pull(peer, asks)
            except ExpertsError as error:
                self._unreachable = None if isinstance(error, Busy) else peer
                self.abort()
                return False
            nbytes = sum(part.nbytes for sums in pulled.values() for part in sums.values())
            if what == "own" and nbytes:  # a shard may not be ready, so its time says nothing of the link
                byte_s = (time.monotonic() - started) / nbytes
                self.byte_s = min(byte_s, self.byte_s or byte_s)
            for uid in asks:
                self._shares[uid].pieces[peer] = pulled[uid]
        return bool(self._shares)

    def _requests(self, what: str) -> Iterator[tuple[str, dict[str, Header]]]:
        for peer in self._peers():
            asks = [
                (uid, {"next": one.round.version, "position": one.position(self._own_id), "of": one.slices})
                for uid, one in self._shares.items()
                if peer in one.members and (what == "own" or one.slices > 1)
            ]
            for start in range(0, len(asks), _PULL_EXPERTS):
                yield peer, {uid: {**ask, "what": what} for uid, ask in asks[start : start + _PULL_EXPERTS]}

    def _peers(self) -> list[str]:
        """Starting after ourselves, so that everyone pulls from a different server at a time."""
        everyone = sorted({self._own_id, *(key for share in self._shares.values() for key in share.members)})
        start = everyone.index(self._own_id)
        return everyone[start + 1 :] + everyone[:start]


def serve_pull(replica: SyncReplica, ask: Header, wait: bool = True) -> Sums:
    """A slice of our own sum, or our finished shard. Raises Busy if the round was given up or replaced."""
    with replica.changed:
        round_ = replica.round
        if round_ and round_.version == Version.read(ask["next"]):
            if ask["what"] == "own":
                return _slice(round_.own, ask["position"], ask["of"])
            if wait and replica.changed.wait_for(lambda: round_.started or round_.failed, SILENCE_S):
                replica.changed.wait_for(lambda: round_.shard is not None or round_.failed, CEILING_S)
            if round_.shard is not None:
                return round_.shard
    raise Busy("it is not in that round")


def _slice(sums: Sums, position: int, count: int) -> Sums:
    """Of each tensor, the elements that member `position` of `count` adds up."""
    if count == 1:
        return {slot: part.cpu() for slot, part in sums.items()}
    return {
        slot: part.view(-1)[part.numel() * position // count : part.numel() * (position + 1) // count].cpu()
        for slot, part in sums.items()
    }
