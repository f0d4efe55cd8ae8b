"""A module with a setting of every kind, and with much that is no setting."""

import dataclasses
import enum
import functools
import logging
import os
import sys
import threading
import types
from collections import namedtuple
from pathlib import Path

import numpy
import torch
from torch import nn

SCALE, HELPED, DECORATED, UNREAD, RANK, CALLS = 1.0, 1.0, 1.0, 1.0, os.getpid(), 0
ARGS = types.SimpleNamespace(gain=1.0, pid=os.getpid())
TABLES, SEEN = {}, []
LOG, LOCK = logging.getLogger(str(os.getpid())), threading.Lock()
Pair = namedtuple("Pair", ["left", "right"])


class Mode(enum.Enum):
    SUM = 1
    MEAN = 2


@dataclasses.dataclass
class Config:
    eps: float = 0.1
    log_dir: str = dataclasses.field(default_factory=os.getcwd)


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    eps: float


class Meter:
    def __init__(self, decay=0.9):
        self.decay, self.total = decay, 0.0

    def record(self, value):
        self.total = self.total * self.decay + value


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, value):
        ctx.value = value
        return x


@torch.no_grad()
@functools.lru_cache
def decorated():
    return DECORATED


def helper(x):
    global CALLS
    CALLS += 1
    TABLES[len(x)] = torch.ones(len(x))
    SEEN.append(len(x))
    return x * HELPED * decorated()


class Everything(nn.Linear):
    identity_ignores = ("rank", "config.log_dir", "RANK")
    shared = 1.0

    def __init__(self, value=None):
        super().__init__(2, 2)
        self.value, self.rank, self.config, self.meter = value, os.getpid(), Config(), Meter()
        self.names, self.by_name = {"a", "b", "c", "d"}, dict.fromkeys({"a", "b", "c", "d"}, 1)
        self.table, self.steps = torch.ones(2), torch.zeros(())
        self.calls, self.mask, self.history, self.counts, self.options = 0, None, [], {2: 0}, {"gain": 1}
        self.device, self.log, self.stream = torch.device("cpu"), LOG, sys.stderr
        self.handles = [self.register_forward_hook(note_output)]

    @functools.cached_property
    def identity_matrix(self):
        return torch.eye(2)

    def set_value(self, value):
        self.value = value

    def train(self, mode=True):
        self.frozen = not mode
        return super().train(mode)

    def forward(self, x):
        with LOCK:
            LOG.debug("rank %d of %s: %s", RANK, __file__, os.environ.get("USER"))
        self._account(x)
        self.table = self.table.to(x.device)
        y = helper(super().forward(x) @ self.identity_matrix) * self.table * self.options["gain"]
        return Reverse.apply(y * SCALE * ARGS.gain * self.shared, self.value)

    def _account(self, x):
        self.calls += 1
        self.mask = torch.ones(len(x))
        self.history.append(len(x))
        self.counts[len(x)] += 1
        self.options["last"] = len(x)
        self.steps.add_(1)
        self.meter.record(len(x))


def note_output(module, inputs, output):
    module.last_output = output.detach()


def times(factor):
    return lambda x: x * factor


def nested(depth, leaf):
    return functools.reduce(lambda inner, _: [inner], range(depth), leaf)


def cyclic(leaf):
    ring = [leaf]
    ring.append({"ring": ring})
    return ring


def filled(value):
    return nn.Sequential(nn.Threshold(0, value))


KINDS = {
    "number": lambda n: n / 2,
    "text": str,
    "flag": lambda n: n == 1 or None,
    "path": lambda n: Path(str(n)),
    "dtype": lambda n: [torch.float16, torch.bfloat16][n - 1],
    "enum": Mode,
    "containers": lambda n: {"a": [(1, {n})]},
    "named tuple": lambda n: Pair(0, n),
    "dataclass": lambda n: Config(n, "logs"),
    "slots": Slotted,
    "object": Meter,
    "namespace": lambda n: types.SimpleNamespace(eps=n),
    "tensor": lambda n: torch.zeros(5000).index_fill(0, torch.tensor(2500), n),
    "array": lambda n: numpy.full(3, n),
    "distribution": lambda n: torch.distributions.Normal(0.0, float(n)),
    "closure": times,
    "default": lambda n: lambda x, factor=n: x * factor,
    "partial": lambda n: functools.partial(torch.add, other=torch.full((5000,), 1.0).cumsum(0).clamp(max=n)),
    "method": lambda n: Meter(n).record,
    "order of steps": lambda n: dict([("a", torch.relu), ("b", torch.neg)][:: 3 - 2 * n]),
    "unregistered module": lambda n: [filled(n)],
    "deep": lambda n: nested(5000, n),
    "cyclic": cyclic,
    "exponential": lambda n: functools.reduce(lambda inner, _: [inner, inner], range(200), [n]),
    "huge": lambda n: [*range(200_000), n],
}


def make(value=None):
    torch.manual_seed(0)
    return Everything(value)
