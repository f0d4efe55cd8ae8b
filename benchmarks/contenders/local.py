"""The expert's own compute, with no transport. It reuses large blocks as our server does."""

from contextlib import AbstractContextManager, nullcontext

from contenders.workload import Client, ModuleClient, Scale
from experts import allocator


def connect() -> AbstractContextManager[Client]:
    allocator.keep_freed_memory()
    return nullcontext(ModuleClient(Scale()))
