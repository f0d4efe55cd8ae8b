"""Modules that run out of memory when told to, and in-process servers for them."""

import copy
import itertools
import math
from contextlib import contextmanager

import torch

from experts import BalancedRemoteExpert, RemoteSequential
from experts.server.options import ServerOptions
from experts.server.server import Server
from tests.modules import Wrapper

_NAMES = (f"e{count}" for count in itertools.count())  # the DHT remembers the servers of earlier tests


class Cramped(Wrapper):
    """Fails a stage that has more rows than `room(stage)`, and lists the rows of those that pass."""

    def __init__(self, inner):
        super().__init__(copy.deepcopy(inner))
        self.room, self.passed = lambda stage: math.inf, []

    def before(self, stage, rows):
        if rows > self.room(stage):
            raise torch.OutOfMemoryError("no room")
        self.passed.append((stage, rows))

    def limit(self, **most):
        self.room, self.passed = lambda stage: most.get(stage, math.inf), []

    def rows(self, stage):
        return [rows for own, rows in self.passed if own == stage]


class CrampedBlock(Cramped):
    """A step fails after it has written to the cache."""

    token_bytes = 64

    def forward_cached(self, x, step):
        y = self.inner.forward_cached(x, step)
        self.before("step", len(x))
        return y


@contextmanager
def serve(dht, *modules, device="cpu", wait_timeout=10, **options):
    """Yields the server and its client: of the one expert, or of the chain of them."""
    name = next(_NAMES)
    hosted = {f"{name}.{index}": module for index, module in enumerate(modules)}
    with Server(dht, lambda: (hosted, ""), ServerOptions(device=device, threads=1, **options)) as server:
        if len(modules) == 1:
            client = BalancedRemoteExpert(dht=dht, uid_prefix=f"{name}.", wait_timeout=wait_timeout)
        else:
            client = RemoteSequential({"n_layer": len(modules)}, dht, name, wait_timeout=wait_timeout)
        with client:
            yield server, client
        server.graphs.shed()  # or closing would wait for their backwards
