"""A long call stops between its experts, forward and backward, so that a chat need not wait for all of it."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from experts.server.compute.adapters import HostedAdapter
from experts.server.hosting.replica import HostedReplica
from experts.server.schedule.worker import Worker

LONG_S = 0.05  # about a token's time: nobody minds waiting for a shorter call


class Pauses:
    """Lets quick calls have the device for up to half of the time. They find and leave no trace of ours."""

    def __init__(self, worker: Worker, replicas: Sequence[HostedReplica]) -> None:
        self._worker, self._replicas = worker, replicas
        self._began_at, self._paused_s = time.monotonic(), 0.0
        self._adapters: Sequence[HostedAdapter] = ()
        self._applied = ExitStack()

    def after(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs one expert. There is a pause after it, and another when a backward comes to it."""
        result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.grad_fn:
            result.register_hook(self._pause)
        self._pause()
        return result

    def take_paused_s(self) -> float:
        paused_s, self._paused_s = self._paused_s, 0.0
        return paused_s

    @contextmanager
    def in_backward(self, adapters: Sequence[HostedAdapter]) -> Iterator[None]:
        """The `adapters` are applied meanwhile, but not in a pause."""
        self._began_at, self._adapters = time.monotonic(), adapters
        with self._applied:
            apply_all(self._applied, adapters)
            yield

    def _pause(self, *_: Any) -> None:
        if not self._is_due():
            return
        self._replicas[0].clock.wait()  # or a quick call would be blamed for our kernels
        generators = self._replicas[0].generators
        states, modes = generators.states(), [replica.mode for replica in self._replicas]
        self._applied.close()
        torch.clear_autocast_cache()  # a cast that it keeps may have no gradient, or another call's dtype
        with torch.no_grad(), torch.autocast(self._replicas[0].device.type, enabled=False):
            while self._is_due():
                self._paused_s += self._worker.run_quick()
                torch.clear_autocast_cache()  # only the outermost autocast does that as it ends
        apply_all(self._applied, self._adapters)
        generators.restore(states)
        for replica, mode in zip(self._replicas, modes, strict=True):
            if replica.mode != mode:
                replica.switch_to(mode)

    def _is_due(self) -> bool:
        return self._worker.has_quick() and 2 * self._paused_s < time.monotonic() - self._began_at


def apply_all(stack: ExitStack, adapters: Sequence[HostedAdapter]) -> None:
    for adapter in adapters:
        stack.enter_context(adapter.applied())
