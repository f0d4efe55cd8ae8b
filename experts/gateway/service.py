"""What both APIs share: from prompts and their settings to a stream of tokens."""

import asyncio
import dataclasses
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from fastapi import Request

from experts.errors import few
from experts.gateway.adapter import DEFAULT
from experts.gateway.chat.template import ChatTemplate
from experts.gateway.decoders import Decoder
from experts.gateway.engine import Engine
from experts.gateway.job import GenerationJob, Token
from experts.gateway.limits import Limits
from experts.gateway.metrics import GatewayMetrics
from experts.gateway.problems import HungUp, Invalid, Problem, TooLong
from experts.gateway.sampling import Sampler, Sampling, defaults_of
from experts.gateway.structured_output.constraint import Constraint, GrammarCompiler
from experts.models.tokenizer import Detokenizer, end_tokens
from experts.pipeline.config import context_of


@dataclass(frozen=True)
class GenerationRequest:
    prompts: Sequence[Sequence[int]]
    max_new_tokens: int | None  # None is `usual_new_tokens`, as far as the limits allow
    sampling: Sampling
    fields: tuple[str, str]  # the request's own names for the first two
    ends: frozenset[int]
    model: object = None  # which may name an adapter
    usual_new_tokens: int | None = None  # None is no limit
    copies: int = 1  # answers to each prompt
    stops: Sequence[str] = ()
    keep_stop: bool = False
    skip_special: bool = True
    continues: bool = True  # the prompt's text, so that a first space counts
    constraint: Constraint | None = None


class Answer(NamedTuple):
    model: str
    jobs: Sequence[GenerationJob]  # each prompt's copies are neighbours
    tokens: AsyncIterator[tuple[int, Token]]  # each with the index of its job; raises Problem


class Gateway:
    def __init__(self, name: str, model: Any, tokenizer: Any, decoder: Decoder, limits: Limits) -> None:
        config = model.config.get_text_config()
        context = context_of(config) or limits.context_without_a_model_limit()
        self.name, self.limits, self.decoder = name, limits.within(context), decoder
        self.tokenizer, self._vocabulary = tokenizer, config.vocab_size
        self.template = ChatTemplate(tokenizer)
        self.sampling = defaults_of(model.generation_config)
        self.ends = frozenset(end_tokens(tokenizer, model.generation_config))
        if (calls := self.template.calls) and calls.end in self.template.special:
            self.ends |= {self.template.special[calls.end]}
        self.grammars = GrammarCompiler(tokenizer, self._vocabulary, self.ends)
        self._contexts = {adapter: context - len(lead) for adapter, lead in decoder.adapters.leads.items()}
        self.context, self.models = self._contexts[DEFAULT], [one or name for one in self._contexts]
        self._watchers: set[asyncio.Task[None]] = set()
        self.engine = Engine(decoder, self.limits)
        self.metrics = GatewayMetrics(self.engine)

    def close(self) -> None:
        self.engine.close()
        self.grammars.close()

    async def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(
            await asyncio.to_thread(self.tokenizer.encode, text, add_special_tokens=add_special_tokens)
        )

    async def answer(self, request: Request, spec: GenerationRequest) -> Answer:
        """Returns once the first token exists, so that a failure until then can have a status of its own."""
        arrived, loop = request.state.arrived, asyncio.get_running_loop()
        adapter = self.adapter_for(spec.model)
        events: asyncio.Queue[tuple[int, Token | Problem]] = asyncio.Queue()  # at most the jobs' new tokens

        def emit(index: int, event: Token | Problem) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(events.put_nowait, (index, event))

        count = len(spec.prompts) * spec.copies
        jobs = await asyncio.to_thread(
            lambda: [self._job(spec, index, adapter, partial(emit, index)) for index in range(count)]
        )
        self._watchers.add(watcher := asyncio.create_task(_end_with(request, jobs)))
        watcher.add_done_callback(self._watchers.discard)
        self.engine.submit(*jobs)
        unseen = set(range(0, count, spec.copies))

        async def take() -> tuple[int, Token]:
            index, event = await events.get()
            if isinstance(event, Problem):
                raise event
            self.metrics.tokens.labels("generated").inc()
            if index in unseen:
                unseen.remove(index)
                self.metrics.tokens.labels("prompt").inc(len(spec.prompts[index // spec.copies]))
                self.metrics.tokens.labels("cached").inc(jobs[index].cached_tokens)
            return index, event

        async def tokens(event: tuple[int, Token], running: int) -> AsyncIterator[tuple[int, Token]]:
            while running := running - bool(event[1].finish):
                yield event
                event = await take()
            self.metrics.request_seconds.observe(time.monotonic() - arrived)
            yield event

        first = await take()
        self.metrics.first_token_seconds.observe(time.monotonic() - arrived)
        return Answer(adapter or self.name, jobs, tokens(first, count))

    def adapter_for(self, model: object) -> str:
        """Any name will do for the only model. Among several, a misspelt one must not get another's text."""
        if len(self.models) == 1 or model in (None, DEFAULT, self.name):
            return DEFAULT
        if model not in self.models:
            raise Invalid(f"the model {model!r:.100} is not one of: {few(self.models)}", "model", 404)
        return str(model)

    def check_answers(self, count: int) -> None:
        if count > (most := self.limits.max_batch + self.limits.max_queue):
            raise Invalid(f"{count} answers are asked for, and --max-batch plus --max-queue is {most}", "n")

    def check_tokens(self, tokens: Sequence[int], field: str) -> None:
        if (most := max(tokens, default=0)) >= self._vocabulary:
            raise Invalid(f"{field} holds token {most}, and the model knows only {self._vocabulary}", field)

    def _job(self, spec: GenerationRequest, index: int, adapter: str, emit: Any) -> GenerationJob:
        prompt = spec.prompts[index // spec.copies]
        room = self._room(spec, len(prompt), self._contexts[adapter])
        self.check_tokens(prompt, spec.fields[0])
        # No request's own seed is that large, and the first copy is what a lone one would be.
        sampling = dataclasses.replace(spec.sampling, seed=spec.sampling.seed + (index % spec.copies << 65))
        sampler = Sampler(sampling, prompt, spec.constraint and spec.constraint.copy())
        context = prompt if spec.continues else ()
        detokenizer = Detokenizer(self.tokenizer, context, spec.stops, spec.keep_stop, spec.skip_special)
        return GenerationJob(prompt, room, sampler, detokenizer, spec.ends, emit, adapter)

    def _room(self, spec: GenerationRequest, length: int, context: int) -> int:
        """How many new tokens a prompt of `length` may get."""
        (prompt, field), asked, limits = spec.fields, spec.max_new_tokens, self.limits
        size, left = f"{prompt} has {length} tokens", context - length
        overflow = f"This model's maximum context length is {context} tokens"  # clients look for these words
        if not length:
            raise Invalid(f"{size}, and needs at least 1", prompt)
        if left < 1:
            raise TooLong(f"{overflow}, and {size}, which leaves no room for an answer", prompt)
        if limits.max_input_tokens and length > limits.max_input_tokens:
            raise TooLong(f"{size}, and --max-input-tokens is {limits.max_input_tokens}", prompt)
        if asked and asked > left:
            raise TooLong(
                f"{overflow}: {field} is {asked}, but the prompt leaves room for only {left}", field
            )
        most = limits.max_new_tokens or left
        if asked and asked > most:
            raise Invalid(f"{field} is {asked}, and --max-new-tokens is {most}", field)
        return asked or min(most, left, spec.usual_new_tokens or left)


async def _end_with(request: Request, jobs: Sequence[GenerationJob]) -> None:
    """The server also reports a disconnect once the response is complete."""
    try:
        while (await request.receive())["type"] != "http.disconnect":
            pass
    finally:
        for job in jobs:
            job.fail(HungUp("the client hung up"))
