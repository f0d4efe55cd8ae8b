"""Holds a request's tokens to a grammar, with llguidance."""

import asyncio
import functools
import subprocess
import sys
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import llguidance
import llguidance.hf
import numpy
import torch

from experts.errors import one_line
from experts.gateway.problems import Invalid, Problem, Unavailable
from experts.gateway.structured_output import trial

_MAX_CHARS = 1 << 18  # of a grammar. OpenAI allows a schema 120,000 for its names and values
_COMPILE_S = 10.0  # with the wait for a thread; a usual schema takes milliseconds
_THREADS = 2  # of their own, so that no request without a grammar waits behind one
_WORK = llguidance.LLParserLimits(verbose_errors=False)  # its defaults bound a step to about 20 ms


class Constraint:
    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy())

    def allowed(self, vocabulary: int) -> torch.Tensor:
        """The tokens that may come next. Raises Problem."""
        mask = numpy.frombuffer(self._matcher.compute_logit_bias(), numpy.uint8)[:vocabulary]
        if self._matcher.is_error() or not mask.any():
            raise Invalid(f"the schema cannot be followed any further: {self._matcher.get_error():.300}")
        return torch.from_numpy(mask.nonzero()[0])

    def advance(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            raise Problem(f"the schema cannot be followed any further: {self._matcher.get_error():.300}")


class GrammarCompiler:
    def __init__(self, tokenizer: Any, vocabulary: int, ends: Collection[int]) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, "experts-grammar")
        self._tokenizer, self._tokens, self._failure = tokenizer, None, ""
        self.markers: dict[str, int] = tokenizer.get_added_vocab()
        try:
            size = max(vocabulary, len(tokenizer))
            self._tokens = llguidance.hf.from_tokenizer(tokenizer, size, sorted(ends))
        except ValueError as error:  # plain text can still be served
            self._failure = one_line(error)

    def bytes_of(self, token: int) -> bytes:
        """Which may be part of a character."""
        return (
            self._tokens.decode_bytes([token]) if self._tokens else self._tokenizer.decode([token]).encode()
        )

    async def compile(self, grammar: str, field: str) -> Constraint:
        """Raises Invalid if it cannot be enforced, and Unavailable if that takes too long to tell."""
        if len(grammar) > _MAX_CHARS:
            raise Invalid(f"{field} makes a grammar of {len(grammar)} characters, over {_MAX_CHARS}", field)
        work = asyncio.get_running_loop().run_in_executor(self._threads, self._compile, grammar, field)
        try:
            return await asyncio.wait_for(work, _COMPILE_S)
        except (asyncio.TimeoutError, subprocess.TimeoutExpired):
            raise Unavailable(f"{field} was not compiled within {_COMPILE_S:g} s", field) from None

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _compile(self, grammar: str, field: str) -> Constraint:
        if not self._tokens:
            raise Invalid(f"{field} cannot be enforced with this tokenizer: {self._failure:.300}", field)
        if not _is_tractable(grammar):
            raise Invalid(f"{field} cannot be enforced: its schema is too large or too deep", field)
        matcher = llguidance.LLMatcher(self._tokens, grammar, log_level=0, limits=_WORK)
        matcher.compute_bitmask()  # the first is the slowest, and may fail
        if matcher.is_error():
            why = matcher.get_error().partition("\n")[0]
            raise Invalid(f"{field} cannot be enforced: {why:.300}", field)
        return Constraint(matcher)


@functools.lru_cache(64)  # an agent sends the same tools in every turn
def _is_tractable(grammar: str) -> bool:
    command = [sys.executable, trial.__file__]
    tried = subprocess.run(command, input=grammar.encode(), capture_output=True, timeout=_COMPILE_S)
    if tried.returncode > 0:  # a limit ends it by a signal
        raise Problem(f"grammars cannot be tried: {tried.stderr.decode(errors='replace')[-300:]}")
    return tried.returncode == 0
