"""Keeps a server's `async` replicas near their pools: copies on joining, and averages from then on."""

import json
import logging
import mmap
import os
import random
import select
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import IO, Any

import torch

from experts.errors import Busy, ExpertsError, SwarmError
from experts.server.schedule.queue import Task
from experts.server.schedule.worker import Worker
from experts.server.training.asynchronous.replica import AsyncReplica
from experts.server.training.peers import PoolPeers
from experts.server.training.state import sign, verify
from experts.swarm.node.channel import DhtChannel
from experts.swarm.node.dht import addresses, place_of
from experts.swarm.records import ReplicaRecord
from experts.swarm.upstream import DHT
from experts.wire import orders
from experts.wire.frames import Frame, Op
from experts.wire.messages import Version, not_finite

logger = logging.getLogger(__name__)

_GROUP_WAIT_S = (4.0, 8.0)  # drawn at random, so that servers that wait for different groups fall into step
_OUT_OF_TOUCH_S = 60.0  # beyond three periods; several failed rounds, or a restart of the helper
_RESTART_S = 5.0  # after a failure, so that a helper that cannot start does not take a core
_IDLE_WEIGHT = 1e-3  # rows: an idle replica follows the busy ones, and idle ones meet halfway
_START_S = 120.0  # the helper imports torch: seconds, and many times that on a crowded machine
_ROUND_S = 30.0  # beyond the wait for a group: three of the averager's timeouts for a silent peer
_SLOWEST_BYTES_PER_S = 1e6  # a round may take as long as such a link needs
_EXIT_S = 1.0  # the helper has only a folder to remove
_POLL_S = 0.1  # how soon a wait notices that the server is stopping


class AveragerHelper:
    """The process that runs averager.py, for one thread. After a SwarmError or OSError it must be closed.

    hivemind's averager forks and shares its DHT's pipe. In a fresh program with a DHT of its own, it inherits
    no CUDA context, thread or socket of the server's.
    """

    def __init__(self, dht: DHT, stopped: threading.Event) -> None:
        place, secret = place_of(dht), DhtChannel.of(dht).secret
        # The entry points too, since only they relay.
        peers = [dht.nearby_address, *dht.initial_peers] if place.exposed else addresses(dht)
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith("EXPERTS_SECRET")
        }
        inherited |= {"EXPERTS_SECRET": secret.text} if secret else {}
        self._stopped, self.place = stopped, place
        self._values = _nameless_file()
        fd, main = self._values.fileno(), f"{__package__}.averager"
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        self._process = subprocess.Popen(
            [sys.executable, "-m", main, str(os.getpid()), str(fd), place.ip, *peers],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            pass_fds=[fd],
            cwd="/",  # -m would import from the working folder first
            env={**inherited, "PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the server
        )

    def find_group(self, group: str, versions: Any, wait_s: float) -> None:
        """Returns when the search is over. `exchange` must follow."""
        self._ask({"group": group, "versions": versions, "wait_s": wait_s}, wait_s + _ROUND_S)

    def exchange(self, values: torch.Tensor) -> tuple[torch.Tensor, list[Any]]:
        """The group's mean, and each member's `versions`. Raises Busy if the round did not happen."""
        self._values.truncate(values.nbytes)
        shared = torch.frombuffer(mmap.mmap(self._values.fileno(), 0), dtype=values.dtype)
        shared.copy_(values)
        timeout_s = _ROUND_S + 2 * values.nbytes / _SLOWEST_BYTES_PER_S
        reply = self._ask({"double": values.dtype is torch.float64}, timeout_s)
        if "missed" in reply:
            raise Busy(reply["missed"])
        return shared.clone(), reply["versions"]

    def close(self) -> None:
        with self._process, self._values:
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_S)
            self._process.kill()

    def _ask(self, request: dict[str, Any], timeout_s: float) -> dict[str, Any]:
        assert self._process.stdin
        self._process.stdin.write(json.dumps(request).encode() + b"\n")
        return self.reply(timeout_s)

    def reply(self, timeout_s: float) -> dict[str, Any]:
        """The first says that it has started."""
        assert self._process.stdout
        deadline, line, poll = time.monotonic() + timeout_s, b"", select.poll()
        poll.register(self._process.stdout, select.POLLIN)
        while not line.endswith(b"\n"):
            if self._stopped.is_set() or time.monotonic() > deadline:
                raise SwarmError(f"its helper did not answer in {timeout_s:.0f} s")
            if poll.poll(_POLL_S * 1000):
                if not (more := self._process.stdout.read(1 << 16)):
                    raise SwarmError("its helper has ended")
                line += more
        reply: dict[str, Any] = json.loads(line)
        if "fault" in reply:
            raise SwarmError(reply["fault"])
        return reply


class Averaging:
    def __init__(
        self,
        replicas: Mapping[str, AsyncReplica],
        peers: PoolPeers,
        worker: Worker,
        announce: Callable[[], None],
        every_s: float,
    ) -> None:
        self._replicas, self._peers, self._worker, self._announce = replicas, peers, worker, announce
        self._every_s = every_s
        self._in_touch_at = dict.fromkeys(replicas, -float("inf"))
        self._helper: AveragerHelper | None = None
        self._stopped = threading.Event()

    def join_pools(self) -> None:
        """Returns once every replica has the newest state that a peer would give it."""
        self._peers.watch()
        self._catch_up()

    def stop(self) -> None:
        self._stopped.set()

    def share(self, request: Frame, uids: Sequence[str]) -> Task:
        """Answers a newcomer's STATE."""

        def run() -> Frame:
            states = self._worker.call(lambda: [self._replicas[uid].snapshot() for uid in uids])
            return orders.write_reply(request, [sign(state) for state in states])

        return Task(run, 0.0, on_device=False)

    def run(self) -> None:
        # By the wall clock, so that servers arrive together.
        while not self._stopped.wait(self._every_s - time.time() % self._every_s):
            try:
                self._catch_up()
                for uids in self._groups():
                    self._run_round(uids)
            except Exception as error:  # training goes on, and so must our attempts
                self._end_helper()
                if not self._stopped.is_set():
                    logger.warning("cannot average with other replicas, and will try again: %s", error)
                self._stopped.wait(_RESTART_S)
        self._end_helper()

    def _catch_up(self) -> None:
        """A replica that is new, or was long cut off, would drag the average back: it copies instead."""
        for uid, replica in self._replicas.items():
            if time.monotonic() < self._in_touch_at[uid] + _OUT_OF_TOUCH_S + 3 * self._every_s:
                continue
            # An untrained replica asks anyone, since a peer's record may be older than its first steps.
            own = replica.version
            sources = [r for r in self._peers.of(uid) if r.version > own or own == Version()]
            if not sources or any(self._copy(uid, r) for r in sources if not self._stopped.is_set()):
                self._in_touch_at[uid] = time.monotonic()

    def _copy(self, uid: str, source: ReplicaRecord) -> bool:
        replica = self._replicas[uid]
        try:
            state = verify(self._peers.ask((source.id, source.address), Op.STATE, {uid: {}})[0][uid])
            if Version.read(state["version"]) > replica.version:
                self._worker.call(partial(replica.restore, state))
                logger.info("copied %s at step %d from %s", uid, replica.version.step, source.id)
        except (ExpertsError, LookupError, TypeError, ValueError) as error:
            logger.debug("cannot copy %s from %s: %s", uid, source.id, error)
            return False
        return True

    def _groups(self) -> list[list[str]]:
        """Experts that the same servers host share a round. Every server takes them in the same order."""
        groups: dict[frozenset[str], list[str]] = {}
        for uid in sorted(self._replicas):
            if servers := frozenset(record.id for record in self._peers.of(uid)):
                groups.setdefault(servers, []).append(uid)
        return list(groups.values())

    def _run_round(self, uids: list[str]) -> None:
        if self._helper and self._helper.place != place_of(self._peers.dht):
            self._end_helper()
        if self._helper is None:
            self._helper = AveragerHelper(self._peers.dht, self._stopped)
            self._helper.reply(_START_S)
        if not all(map(self._is_settled, uids)):
            self._announce()  # an idle peer comes when it sees that we have moved
            try:
                self._average(self._helper, uids)
            except Busy as error:
                logger.debug("no round for %s: %s", uids[0], error)
                return
            self._announce()
        self._in_touch_at.update(dict.fromkeys(uids, time.monotonic()))

    def _is_settled(self, uid: str) -> bool:
        """Whether nobody has stepped since the last average."""
        own = self._replicas[uid].version
        averaged = own.attempt > 0 or own == Version()
        return averaged and all(record.version == own for record in self._peers.of(uid))

    def _average(self, helper: AveragerHelper, uids: list[str]) -> None:
        replicas = [self._replicas[uid] for uid in uids]
        dht, identities = self._peers.dht, self._peers.identities
        group = repr([getattr(dht, "namespace", ""), [(uid, identities[uid]) for uid in uids]])
        if secret := DhtChannel.of(dht).secret:  # whoever knows a group's name can join it
            group += secret.derive("averaging").hex()
        versions = [replica.version for replica in replicas]
        helper.find_group(group, versions, random.SystemRandom().uniform(*_GROUP_WAIT_S))
        # Only now: an average that lands a second's steps after it was taken pushes replicas past each other.
        contributions = self._worker.call(lambda: list(map(AsyncReplica.contribute, replicas, versions)))
        # A round has one weight for all its experts, so each is weighted here, and its weight travels too.
        parts = []
        for contribution in contributions:
            weight = contribution.fresh_rows or _IDLE_WEIGHT
            parts.append(torch.cat([contribution.values * weight, contribution.values.new_full([1], weight)]))
        mean, gathered = helper.exchange(torch.cat(parts))
        if not_finite([mean]):
            raise Busy("the average is not finite")

        def apply() -> None:
            for index, part in enumerate(mean.split([len(part) for part in parts])):
                newest = max(Version.read(theirs[index]) for theirs in gathered)
                average = (part[:-1] / part[-1]).to(contributions[index].values.dtype)
                replicas[index].apply_average(contributions[index], average, newest)

        self._worker.call(apply)

    def _end_helper(self) -> None:
        helper, self._helper = self._helper, None
        if helper:
            helper.close()


def _nameless_file() -> IO[bytes]:
    if sys.platform == "linux":
        return open(os.memfd_create("experts-averaging"), "r+b")
    return tempfile.TemporaryFile()
