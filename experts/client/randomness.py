"""Lends the caller's random stream to an expert, so that it draws what a local module would."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from experts.wire.frames import to_bytes

_lent = threading.Lock()


@dataclass
class Loan:
    state: bytes
    returned: bytes | None = None  # where the expert left the stream


@contextmanager
def lend_stream() -> Iterator[Loan]:
    """While the stream is lent, other threads' calls get a branch of it, so no two share a mask."""
    lock = _lent
    if not lock.acquire(blocking=False):
        yield Loan(branch())
        return
    try:
        loan = Loan(to_bytes(torch.get_rng_state()))
        yield loan
        # If another thread drew meanwhile, moving the stream could make it repeat those numbers.
        if loan.returned and loan.state == to_bytes(torch.get_rng_state()):
            torch.set_rng_state(torch.frombuffer(bytearray(loan.returned), dtype=torch.uint8))
    finally:
        lock.release()


def branch() -> bytes:
    """The state of a new generator, seeded by one draw from the caller's."""
    return to_bytes(torch.Generator().manual_seed(draw_seed()).get_state())


def draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def _after_fork() -> None:
    global _lent
    _lent = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
