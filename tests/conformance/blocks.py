"""What the servers host: blocks that log each pass, and fail when a test's script tells them to."""

import math
import os
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

DIM = 16
_LONGEST_HANG_S = 300


class Pass(NamedTuple):
    pid: int
    uid: str
    stage: str
    rows: int


class Script:
    """A folder that a test and its servers share: orders go one way, and a log the other."""

    def __init__(self, folder):
        self.folder = Path(folder)
        (self.folder / "log").touch()

    @contextmanager
    def order(self, action, target, stage=None):
        """`action` is "raise", "hang", "hang-once", "nan" or "nan-once".

        `target` is a block's uid, or a server's pid.
        """
        stages = [stage] if stage else ["forward", "backward"]
        orders = [self.folder / f"{action} {target} {one}" for one in stages]
        for order in orders:
            order.touch()
        try:
            yield
        finally:
            for order in orders:
                order.unlink(missing_ok=True)
            (self.folder / "taken").unlink(missing_ok=True)

    @contextmanager
    def watch(self):
        """Gives a list that, once the block has ended, holds the passes that began within it."""
        passes = []
        with open(self.folder / "log") as log:
            log.seek(0, os.SEEK_END)
            yield passes
            lines = map(str.split, log)
            passes += [Pass(int(pid), uid, stage, int(rows)) for pid, uid, stage, rows in lines]

    def follow(self, uid, stage, rows):
        """Returns what to multiply the result by."""
        with open(self.folder / "log", "a") as log:
            log.write(f"{os.getpid()} {uid} {stage} {rows}\n")
        if (self.folder / f"raise {uid} {stage}").exists():
            raise ArithmeticError(f"scripted failure in the {stage}")
        with suppress(FileNotFoundError):
            (self.folder / f"hang-once {uid} {stage}").rename(self.folder / "taken")
            _hang_while(self.folder / "taken")
        _hang_while(self.folder / f"hang {os.getpid()} {stage}")
        with suppress(FileNotFoundError):
            (self.folder / f"nan-once {uid} {stage}").unlink()
            return math.nan
        return math.nan if (self.folder / f"nan {uid} {stage}").exists() else 1


def _hang_while(order):
    deadline = time.monotonic() + _LONGEST_HANG_S
    while order.exists() and time.monotonic() < deadline:
        time.sleep(0.02)


class Block(nn.Module):
    """Treats each token by itself. A server's copy is given a `script`, a `uid` and perhaps a pace."""

    recheck = False  # a recheck would show in the log, and could take an order
    script = uid = None
    row_s = 0.0
    identity_ignores = ("script", "uid")

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(DIM, DIM)
        nn.init.orthogonal_(self.linear.weight)  # so that a gradient is still large after several blocks

    def forward(self, x, *args, **kwargs):
        return self._scripted(x, *args, **kwargs)

    def compute(self, x):
        # Rounding alone is too little to tell a pass that forgot autocast from one that did not.
        return self.linear(x / 2 if torch.is_autocast_enabled("cpu") else x).tanh()

    def example_inputs(self, rows):
        return (torch.randn(rows, DIM),)

    def extra_repr(self):
        return f"row_s={self.row_s}"  # a server times one block of each architecture

    def _scripted(self, x, *args, **kwargs):
        if not self.script:
            return self.compute(x, *args, **kwargs)
        rows = len(x)
        y = self._begin("forward", rows) * self.compute(x, *args, **kwargs)
        if y.requires_grad:
            y.register_hook(lambda grad: self._begin("backward", rows) * grad)
        return y

    def _begin(self, stage, rows):
        factor = self.script.follow(self.uid, stage, rows)
        time.sleep(self.row_s * rows)
        return factor


class Dropping(Block):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout(0.3)

    def compute(self, x):
        return self.dropout(super().compute(x))


class Pinned(Dropping):
    """Its factory has put a part of it in eval mode, as is done with a pretrained batch norm."""

    def __init__(self):
        super().__init__()
        self.dropout.eval()


class Noisy(Block):
    """Draws in eval mode too, which is the only mode of a session."""

    def compute(self, x):
        return nn.functional.dropout(super().compute(x), 0.3, training=True)


class Shifted(Block):
    """Takes a tensor that all rows share, and one with an entry for each row."""

    def compute(self, x, shift, scale):
        return super().compute((x + shift) * scale)

    def example_inputs(self, rows):
        return torch.randn(rows, 1, DIM), torch.randn(DIM), torch.randn(rows, 1, 1)


class Masked(Block):
    """Mixes the tokens of each row by a [T, T] mask that all rows share."""

    def compute(self, x, attention_mask=None):
        if attention_mask is not None:  # a mask that was cut by rows would still broadcast
            x = (x.new_ones(len(x), x.shape[1], x.shape[1]) * attention_mask) @ x / x.shape[1]
        return super().compute(x)


class Transparent(Block):
    """Returns `x`, and gives `other` a gradient of its own value: each shows how it has travelled."""

    def compute(self, x, other=None):
        if other is None:
            return x.clone()
        half_square = other.square() / 2
        return x + (half_square - half_square.detach())

    def example_inputs(self, rows):
        return torch.randn(rows, 1, DIM), torch.randn(rows, 1, DIM)


class Cached(nn.Module):
    """Gives a block the mean of each token and those before it, so that a wrong cache shows."""

    token_bytes = 4 * DIM

    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, x):
        return self.block(_running_mean(x))

    def forward_cached(self, x, step):
        return self.block(_running_mean(step.extend(id(self), x))[:, -x.shape[1] :])

    def example_inputs(self, rows):
        return (torch.randn(rows, 1, DIM),)


def _running_mean(x):
    return x.cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None]
