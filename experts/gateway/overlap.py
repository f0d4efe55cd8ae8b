"""Decodes a batch as two halves: one's attention runs here while the other's experts run on servers."""

import contextvars
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from balancer.trial import Trial
from experts.client.background import Background
from experts.client.call.split import even_sizes, slices
from experts.moe.experts import RemoteExperts

Prepare = Callable[[Sequence[slice]], Sequence[Callable[[], torch.Tensor]]]  # from rows to what runs them


class Overlap:
    """For one thread. Halves are used only while they are timed to be faster than the whole batch.

    They are not where the client shares a processor with its servers, or where a step's time goes on
    reading weights, which each half would do again.
    """

    def __init__(self, model: nn.Module) -> None:
        self._mixtures = [module for module in model.modules() if isinstance(module, RemoteExperts)]
        self._trials: defaultdict[int, Trial] = defaultdict(Trial)  # for each power of two of rows
        self._background = Background()

    def step(self, rows: int, prepare: Prepare) -> torch.Tensor:
        trial = self._trials[rows.bit_length()]
        halved, began = rows > 1 and trial.choose(rows), time.monotonic()
        runs = prepare(slices(even_sizes(rows, 1 + halved)))
        result = self._in_turns(*runs) if halved else runs[0]()
        trial.observe(rows, halved, time.monotonic() - began)
        return result

    def close(self) -> None:
        self._background.close()

    def _in_turns(self, *halves: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Only one half computes at a time, so they share the model and its KV cache safely."""
        turn = threading.Lock()  # each wait for it ends, since no half waits for anything while it has it

        def run(half: Callable[[], torch.Tensor]) -> torch.Tensor:
            with turn:
                return half()

        def give_way(*_: Any) -> None:
            turn.release()

        def resume(*_: Any) -> None:
            turn.acquire()

        with ExitStack() as hooks:
            for mixture in self._mixtures:
                hooks.enter_context(mixture.register_forward_pre_hook(give_way, prepend=True))
                hooks.enter_context(mixture.register_forward_hook(resume, prepend=True, always_call=True))
            context = contextvars.copy_context()
            other = self._background.submit(lambda: context.run(run, halves[1]), 0.0)
            try:
                own = run(halves[0])
            finally:
                wait([other])  # its calls have deadlines
        return torch.cat([own, other.result()])
