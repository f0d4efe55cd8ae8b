"""Importing torch or transformers in a process of our own. A user's process keeps its collector as it is."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """What they make lasts, and searching it for garbage as it loads would add a sixth to the start."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
