"""Runs the `experts` command for a benchmark, and makes sure that it ends."""

import select
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

START_TIMEOUT_S = 600.0  # a first run downloads the model
EXPERTS = [str(Path(sys.executable).with_name("experts"))]

Process = subprocess.Popen[str]


@contextmanager
def running(*command: str, env: Mapping[str, str] | None = None, apart: bool = False) -> Iterator[Process]:
    """`apart` gives it its own session. Linux shares the cores among sessions, so others cannot starve it."""
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env, start_new_session=apart
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def await_ready(process: Process) -> dict[str, str]:
    """The fields of its ready line."""
    assert process.stdout
    line = process.stdout.readline() if select.select([process.stdout], [], [], START_TIMEOUT_S)[0] else ""
    if not line.startswith("ready"):
        sys.exit("a server did not start")
    return dict(field.split("=", 1) for field in line.split()[1:])


@contextmanager
def swarm(common: Sequence[str], *servers: Sequence[str]) -> Iterator[tuple[str, list[Process]]]:
    """An entry point, and a server for each list of flags. Yields the swarm's address and the servers."""
    with ExitStack() as stack:
        peers = await_ready(stack.enter_context(running(*EXPERTS, "dht")))["peers"]
        started = [
            stack.enter_context(running(*EXPERTS, "serve", "--peers", peers, *common, *own))
            for own in servers
        ]
        for server in started:
            await_ready(server)
        yield peers, started
