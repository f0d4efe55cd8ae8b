"""The threads behind `submit`."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from experts.errors import ExpertsError
from experts.wire.link import MAX_LANES

MAX_PENDING = 4096  # past this `submit` waits: each holds its inputs


class Background:
    """Starts threads as they are needed. They end with `close`, or with this object."""

    def __init__(self) -> None:
        self._start()

    def submit(self, run: Callable[[], Any], wait_s: float) -> "Future[Any]":
        """Runs `run` with the calling thread's gradient mode."""
        if self._pid != os.getpid():
            self._start()
        grad, inference, room = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), self._room

        def in_callers_mode() -> Any:
            with torch.inference_mode(inference), torch.set_grad_enabled(grad):
                return run()

        if not room.acquire(timeout=wait_s):
            raise ExpertsError(f"{MAX_PENDING} submitted calls were still unfinished after {wait_s:g} s")
        future = self._threads.submit(in_callers_mode)
        future.add_done_callback(lambda _: room.release())
        return future

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def __reduce__(self) -> tuple[type["Background"], tuple[()]]:
        return Background, ()

    def _start(self) -> None:
        self._pid = os.getpid()
        self._threads = ThreadPoolExecutor(MAX_LANES, "experts-submit")
        self._room = threading.Semaphore(MAX_PENDING)
