"""Ends the process by a given time, whatever its shutdown is still waiting for."""

import os
import threading
from collections.abc import Callable, Sequence

from experts.errors import few

_MARGIN_S = 0.5  # to notice the signal, and for the system to end this process and its DHT


def exit_within(timeout_s: float, unsaved: Callable[[], Sequence[str]]) -> None:
    """If it comes to that, the status is 1 if `unsaved` names an expert, else 0."""

    def cut_short() -> None:
        late, names = f"--drain-timeout ({timeout_s:g} s) ran out", unsaved()
        line = (
            f"error: {late} before the latest state of {few(names)} was saved; earlier checkpoints stand"
            if names
            else f"{late}, so the server stops now; clients retry its unfinished calls"
        )
        try:
            os.write(2, f"{line}\n".encode())  # a stuck thread may hold the lock of logging or of stderr
        finally:
            os._exit(1 if names else 0)

    timer = threading.Timer(timeout_s - min(_MARGIN_S, timeout_s / 10), cut_short)
    timer.daemon = True
    timer.start()
