"""Takes jobs, and gives each to one of its batches: there is a batch for each route that can work at once."""

import threading
import time

from experts.errors import few
from experts.gateway.batch import Batch
from experts.gateway.decoders import Decoder
from experts.gateway.job import GenerationJob
from experts.gateway.limits import Limits
from experts.gateway.problems import Unavailable

_MAX_BATCHES = 16  # each has a thread, and they share one interpreter
_NEIGHBOUR_TOKENS = 256  # of a prompt, that delay a job about as much as one more job in its batch
_JOIN_S = 5.0  # a batch's thread ends at once unless a step is waiting for a server


class Engine:
    """Any thread may call it."""

    def __init__(self, decoder: Decoder, limits: Limits) -> None:
        self._decoder, self._limits = decoder, limits
        self._batches: list[Batch] = []
        self._stopped = False
        self._lock = threading.Lock()
        self._add_batch(decoder)

    def load(self) -> tuple[int, int]:
        """How many jobs are running, and how many are waiting."""
        running, waiting = zip(*(batch.load() for batch in self._batches), strict=True)
        return sum(running), sum(waiting)

    def check(self) -> None:
        """Raises Unavailable if a job would be turned away now."""
        self._check_servers()
        if sum(self.load()) >= self._capacity(1):  # until then the routes need not be counted
            self._check_room(self._routes())

    def submit(self, *jobs: GenerationJob) -> None:
        """Raises Unavailable. It may have taken the first of them by then."""
        with self._lock:
            if self._stopped:
                raise Unavailable("the gateway is shutting down")
            self._check_servers()
            routes = self._routes()
            for job in jobs:
                self._check_room(routes)
                if len(self._batches) < routes and all(any(batch.load()) for batch in self._batches):
                    self._add_batch(self._decoder.another())
                self._choose(job, routes).submit(job)

    def close(self) -> None:
        with self._lock:
            self._stopped = True
        for batch in self._batches:
            batch.stop()
        deadline = time.monotonic() + _JOIN_S
        for batch in self._batches:
            batch.join(max(0.0, deadline - time.monotonic()))

    def _check_servers(self) -> None:
        if missing := self._decoder.missing():
            raise Unavailable(f"no server has {few(missing)}")

    def _check_room(self, routes: int) -> None:
        if (count := sum(self.load())) >= self._capacity(routes):
            raise Unavailable(f"the queue is full: {count} requests fill --max-batch and --max-queue")

    def _capacity(self, routes: int) -> int:
        return self._limits.max_batch * routes + self._limits.max_queue

    def _routes(self) -> int:
        return min(self._decoder.count_routes(), _MAX_BATCHES)

    def _add_batch(self, decoder: Decoder) -> None:
        self._batches.append(Batch(decoder, self._limits, len(self._batches), self._batches))

    def _choose(self, job: GenerationJob, routes: int) -> Batch:
        """The batch in which it should start and run soonest."""
        if len(self._batches) == 1:
            return self._batches[0]
        loads = [sum(batch.load()) for batch in self._batches]
        fastest_s = min((batch.step_s for batch in self._batches if batch.step_s), default=1.0)
        in_use = sorted(range(len(loads)), key=lambda at: self._batches[at].shares_route())[:routes]

        def cost(at: int) -> tuple[bool, float]:
            batch = self._batches[at]
            # One whose servers have gone shares another's, and is worth that only for its prefixes.
            neighbours = loads[at] if at in in_use else sum(loads) + 1
            tokens = batch.unread(job) + _NEIGHBOUR_TOKENS * (neighbours + 1)
            return loads[at] >= self._limits.max_batch, tokens * (batch.step_s or fastest_s)

        return self._batches[min(range(len(loads)), key=cost)]
