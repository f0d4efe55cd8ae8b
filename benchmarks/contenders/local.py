"""The expert's own compute, with no transport."""

from contextlib import AbstractContextManager, nullcontext

from contenders.workload import Client, ModuleClient, Scale


def connect() -> AbstractContextManager[Client]:
    return nullcontext(ModuleClient(Scale()))
