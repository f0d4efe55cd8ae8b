"""One request as the engine sees it, and the tokens that it gives."""

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import torch

from experts.gateway.adapter import DEFAULT
from experts.gateway.problems import Problem
from experts.gateway.sampling import Sampler
from experts.models.tokenizer import Detokenizer


class Token(NamedTuple):
    id: int
    text: str  # what has become certain with it, which may be nothing
    logprob: float
    special: bool
    finish: str | None  # on the last: "length", "eos_token" or "stop_sequence"
    top: Sequence[tuple[int, float]] = ()  # the likeliest tokens, with their logprobs
    settled: bool = True  # no text is held back for being the start of a stop sequence


class GenerationJob:
    """One request as the engine sees it: a prompt in, and an event out for each token.

    `emit` is called on the engine's thread. Nothing follows a Problem, or a token with `finish`.
    """

    def __init__(
        self,
        prompt: Sequence[int],
        max_new_tokens: int,
        sampler: Sampler,
        detokenizer: Detokenizer,
        ends: Container[int],
        emit: Callable[[Token | Problem], None],
        adapter: str = DEFAULT,
    ) -> None:
        self.adapter = adapter
        self.tokens = list(prompt)  # and then those chosen, of which the model has yet to read the last
        self.prefilled: int | None = 0  # how far the model has read them; None once it decodes
        self.cached_tokens: int = 0  # of the prompt, which the model did not have to read again
        self.preempted = False  # it has had to give up its row
        self.over = False  # any thread may set it, to give up the job's place
        self._left, self._ends = max_new_tokens, ends
        self._sampler, self._detokenizer, self._emit = sampler, detokenizer, emit

    def advance(self, logits: torch.Tensor) -> None:
        if self.over:
            return
        try:
            token, logprob, top = self._sampler.choose(logits)
        except Problem as problem:
            self.fail(problem)
            return
        self.tokens.append(token)
        self._left -= 1
        ended = token in self._ends
        text = self._detokenizer.add(None if ended else token, last=ended or not self._left)
        finish = None if self._left else "length"
        if self._detokenizer.stopped:
            finish = "stop_sequence"
        elif ended:
            finish = "eos_token"
        self.over |= finish is not None
        self._emit(Token(token, text, logprob, ended, finish, top, self._detokenizer.settled))

    def fail(self, problem: Problem) -> None:
        if not self.over:
            self.over = True
            self._emit(problem)
