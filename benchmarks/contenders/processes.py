"""Starts a contender's processes and makes sure that they end.

The client leads a process group that also holds its server. A child stops when its stdin closes, which
happens however its parent ends.
"""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from contenders import START_TIMEOUT_S, Cell
from experts import allocator

STOP_TIMEOUT_S = 10.0
SLOWEST_BYTES_PER_S = 2**18  # for all of one size's calls; several times what the slowest contender needs


class ContenderError(Exception):
    """A contender crashed, hung or gave wrong numbers."""


def measure_in_fresh_processes(names: Sequence[str], sizes: Sequence[int], budget_s: float) -> list[Cell]:
    each_s = 2 * START_TIMEOUT_S + sum(4 * budget_s + size / SLOWEST_BYTES_PER_S for size in sizes)
    name, timeout_s = ",".join(names), len(names) * each_s
    arguments = ["measure", name, str(budget_s), *map(str, sizes)]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        client = _start(
            arguments, allocator.environment() if name == "local" else {}, stderr=log, start_new_session=True
        )
        try:
            cells = [Cell(**fields) for fields in json.loads(_read_line(client, timeout_s))]
            with suppress(subprocess.TimeoutExpired):
                client.wait(STOP_TIMEOUT_S)
            return cells
        except ContenderError as error:
            log.seek(0)
            raise ContenderError(f"{name} {error}. Its log ends:\n{log.read()[-2000:]}") from None
        finally:
            _stop(client)
            _end_group(client.pid)


@contextmanager
def server_process(name: str, *arguments: str, **variables: str) -> Iterator[str]:
    """Runs the contender's `serve(*arguments)`, and yields the first line that it prints."""
    server = _start(["serve", name, *arguments], variables)
    try:
        yield _read_line(server, START_TIMEOUT_S)
    finally:
        _stop(server)


def wait_until_dismissed() -> None:
    # Not sys.stdin: a forked child closes it, and would wait for ever on the lock that a reader held.
    os.read(0, 1)


def stop_with_parent() -> None:
    """Interrupts this client once its parent is done with it, and kills its group if that is not enough."""

    def watch() -> None:
        wait_until_dismissed()
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(STOP_TIMEOUT_S)
        os.killpg(0, signal.SIGKILL)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
    threading.Thread(target=watch, daemon=True).start()


def _start(arguments: Sequence[str], variables: dict[str, str], **options: Any) -> "subprocess.Popen[bytes]":
    search_path = [str(Path(__file__).resolve().parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return subprocess.Popen(
        [sys.executable, "-m", "contenders", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | variables | {"PYTHONPATH": os.pathsep.join(search_path), "OMP_NUM_THREADS": "1"},
        **options,
    )


def _read_line(process: "subprocess.Popen[bytes]", timeout_s: float) -> str:
    assert process.stdout is not None
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        # An orphan can hold the pipe open, so its closing is not the only sign of death.
        ended = process.poll() is not None
        readable, _, _ = select.select([process.stdout], [], [], 0.5)
        if readable and (line := process.stdout.readline()):
            return line.decode().strip()
        if readable or ended:
            raise ContenderError("ended without an answer")
    raise ContenderError(f"gave no answer in {timeout_s:.0f} s")


def _stop(process: "subprocess.Popen[bytes]") -> None:
    assert process.stdin is not None
    process.stdin.close()
    try:
        process.wait(STOP_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait(STOP_TIMEOUT_S)


def _end_group(group_id: int) -> None:
    # Not at once: torch's shared-memory manager outlives its users briefly, to delete their files.
    deadline = time.monotonic() + 3.0
    with suppress(ProcessLookupError, PermissionError):
        while time.monotonic() < deadline:
            os.killpg(group_id, 0)
            time.sleep(0.05)
        os.killpg(group_id, signal.SIGKILL)
