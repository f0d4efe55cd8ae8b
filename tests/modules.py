"""Modules for servers to host."""

import os
import signal
import time
from collections import namedtuple
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

Pair = namedtuple("Pair", ["left", "right"])
DIM = 16


class Ffn(nn.Sequential):
    def __init__(self, dim=DIM, dropout=0.0, activation=nn.GELU):
        super().__init__(nn.Linear(dim, 4 * dim), activation(), nn.Dropout(dropout), nn.Linear(4 * dim, dim))
        self.dim = dim

    def example_inputs(self, rows):
        return (torch.randn(rows, self.dim, dtype=self[0].weight.dtype),)


class Apply(nn.Module):
    recheck = False  # the function may do anything

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, DIM)

    def forward(self, x, ids=None, *, mask=None, scale=1.0):
        y = x + self.embed(ids)
        return {"y": y.masked_fill(mask, 0) * scale, "pair": Pair(y.sin(), [y.argmax(-1), None, "text"])}


class Wrapper(nn.Module):
    """Calls `before(stage, rows)` ahead of the inner module's forward, and of its backward."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        rows = len(x)
        self.before("forward", rows)
        y = self.inner(x)
        if y.requires_grad:
            y.register_hook(lambda grad: self.before("backward", rows))
        return y

    def example_inputs(self, rows):
        return self.inner.example_inputs(rows)


class Paced(Wrapper):
    """`pace`, if it names a file that exists, holds a rate that overrides `rows_per_s`."""

    identity_ignores = ("rows_per_s", "pace")

    def __init__(self, inner, rows_per_s, pace=None):
        super().__init__(inner)
        self.rows_per_s, self.pace = rows_per_s, pace

    def before(self, stage, rows):
        rate = self.rows_per_s
        if self.pace:
            with suppress(FileNotFoundError, ValueError):
                rate = float(Path(self.pace).read_text())
        time.sleep(rows / rate)


class Trapped(Wrapper):
    """The first replica to reach an armed stage signals its own server, or sleeps."""

    identity_ignores = ("folder",)
    recheck = False  # a recheck could take an order that is meant for a call

    def __init__(self, inner, folder):
        super().__init__(inner)
        self.folder = Path(folder)

    def arm(self, stage, action, times=1):
        for count in range(times):
            draft = self.folder / "draft"
            draft.write_text(str(action.name if isinstance(action, signal.Signals) else action))
            draft.rename(self.folder / f"{stage}.{count}")

    def armed(self):
        return any(self.folder.glob("*ward.*"))

    def before(self, stage, rows):
        for trap in self.folder.glob(f"{stage}.*"):
            with suppress(FileNotFoundError):
                action = trap.rename(self.folder / f"sprung-by-{os.getpid()}").read_text()
                if action.startswith("SIG"):
                    os.kill(os.getpid(), signal.Signals[action])
                else:
                    time.sleep(float(action))
                return


class Mixture(nn.ModuleList):
    """The local twin of RemoteExperts."""

    def forward(self, x, chosen, gates):
        total = torch.zeros_like(x)
        for index, expert in enumerate(self):
            tokens, places = torch.where(chosen == index)
            if len(tokens):
                total = total.index_add(0, tokens, expert(x[tokens]) * gates[tokens, places, None])
        return total


def seeded(make, *args, seed=0, **kwargs):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return make(*args, **kwargs)


class Table(nn.Module):
    """Takes one argument that all rows share."""

    def forward(self, x, table):
        time.sleep(len(x) / 2000)
        return {"y": (x @ table).tanh(), "top": x.argmax(-1)}

    def example_inputs(self, rows):
        return torch.randn(rows, DIM), torch.randn(DIM, DIM)


class Counting(nn.Module):
    """Says how many rows ran together, past eight: the check at start uses no more. Refuses NaN."""

    def forward(self, x):
        time.sleep(0.02)
        if x.isnan().any():
            raise ValueError("not a number")
        return x * 2, torch.full((len(x),), len(x) if len(x) > 8 else 0)

    def example_inputs(self, rows):
        return (torch.randn(rows, DIM),)
