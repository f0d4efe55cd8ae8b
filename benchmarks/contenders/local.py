"""The expert's own compute, with no transport. It reuses large blocks as our server does."""

from contextlib import AbstractContextManager, nullcontext

from contenders.workload import Client, ModuleClient, Scale
from experts.server import heap


def connect() -> AbstractContextManager[Client]:
    heap.expect(heap.LARGE_BYTES)
    return nullcontext(ModuleClient(Scale()))
