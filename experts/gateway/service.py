"""What both APIs share: from a prompt and its settings to a stream of tokens, counted for Prometheus."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from fastapi import Request
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from experts.client.observe.metrics import MetricsCollector
from experts.errors import UsageError, few
from experts.gateway.adapter import DEFAULT
from experts.gateway.decoders import Decoder
from experts.gateway.engine import Engine
from experts.gateway.job import GenerationJob, Token
from experts.gateway.limits import Limits
from experts.gateway.problems import HungUp, Invalid, Problem
from experts.gateway.sampling import Sampler, Sampling
from experts.models.tokenizer import Detokenizer, encode_chat
from experts.pipeline.config import context_of

# From a small model's first token to a long answer from a large one.
_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class GatewayMetrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(MetricsCollector())
        self.responses = Counter(
            "experts_gateway_responses", "HTTP responses.", ["route", "status"], registry=registry
        )
        self.tokens = Counter(
            "experts_gateway_tokens", "Tokens read and written.", ["kind"], registry=registry
        )
        timer = partial(Histogram, buckets=_SECONDS, registry=registry)
        self.first_token_seconds = timer(
            "experts_gateway_first_token_seconds", "From a request to its first token."
        )
        self.request_seconds = timer("experts_gateway_request_seconds", "From a request to its last token.")
        requests = Gauge(
            "experts_gateway_requests", "Requests that are not finished.", ["state"], registry=registry
        )
        requests.labels("running").set_function(lambda: engine.load()[0])
        requests.labels("waiting").set_function(lambda: engine.load()[1])


class GenerationRequest(NamedTuple):
    prompt: str | Sequence[Mapping[str, str]]  # text to continue, or a chat's messages
    max_new_tokens: int | None  # None is as many as the limits allow
    sampling: Sampling
    stops: Sequence[str]
    keep_stop: bool
    fields: tuple[str, str]  # the request's own names for the first two
    model: object = None  # which may name an adapter


class Answer(NamedTuple):
    model: str
    prompt_tokens: int
    tokens: AsyncIterator[Token]  # raises Problem


class Gateway:
    def __init__(self, name: str, model: Any, tokenizer: Any, decoder: Decoder, limits: Limits) -> None:
        self.name, self.limits, self.decoder = name, limits, decoder
        self.engine = Engine(decoder, limits)
        self.metrics = GatewayMetrics(self.engine)
        self._tokenizer, self._vocabulary = tokenizer, model.config.get_text_config().vocab_size
        ends = model.generation_config.eos_token_id
        self._ends = frozenset(ends if isinstance(ends, list) else [ends])
        context = context_of(model.config.get_text_config())
        self._contexts: dict[str, int] = {
            adapter: context - len(lead) if context else limits.max_input_tokens + limits.max_new_tokens
            for adapter, lead in decoder.adapters.leads.items()
        }
        self.context, self.models = self._contexts[DEFAULT], [one or name for one in self._contexts]
        self._watchers: set[asyncio.Task[None]] = set()

    async def answer(self, request: Request, spec: GenerationRequest) -> Answer:
        """Returns once the first token exists, so that a failure until then can have a status of its own."""
        arrived, loop = time.monotonic(), asyncio.get_running_loop()
        adapter = self._adapter_for(spec.model)
        prompt = await asyncio.to_thread(self._encode, spec, context := self._contexts[adapter])
        events: asyncio.Queue[Token | Problem] = asyncio.Queue()  # holds at most the job's new tokens

        def emit(event: Token | Problem) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(events.put_nowait, event)

        detokenizer = Detokenizer(
            self._tokenizer, prompt if isinstance(spec.prompt, str) else (), spec.stops, spec.keep_stop
        )
        job = GenerationJob(
            prompt,
            self._room(spec, context - len(prompt)),
            Sampler(spec.sampling, prompt),
            detokenizer,
            self._ends,
            emit,
            adapter,
        )
        self.engine.submit(job)
        self._watchers.add(watcher := asyncio.create_task(_end_with(request, job)))
        watcher.add_done_callback(self._watchers.discard)

        async def take() -> Token:
            if isinstance(event := await events.get(), Problem):
                raise event
            self.metrics.tokens.labels("generated").inc()
            return event

        async def tokens(token: Token) -> AsyncIterator[Token]:
            while not token.finish:
                yield token
                token = await take()
            self.metrics.request_seconds.observe(time.monotonic() - arrived)
            yield token

        first = await take()
        self.metrics.tokens.labels("prompt").inc(len(prompt))
        self.metrics.first_token_seconds.observe(time.monotonic() - arrived)
        return Answer(adapter or self.name, len(prompt), tokens(first))

    def _adapter_for(self, model: object) -> str:
        """Any name will do for the only model. Among several, a misspelt one must not get another's text."""
        if len(self.models) == 1 or model in (None, DEFAULT, self.name):
            return DEFAULT
        if model not in self.models:
            raise Invalid(f"the model {model!r:.100} is not one of: {few(self.models)}", "model", 404)
        return str(model)

    def _encode(self, spec: GenerationRequest, context: int) -> list[int]:
        field, text = spec.fields[0], spec.prompt
        try:
            prompt: list[int] = (
                self._tokenizer.encode(text) if isinstance(text, str) else encode_chat(self._tokenizer, text)
            )
        except UsageError as error:
            raise Invalid(str(error), field) from None
        most = min(self.limits.max_input_tokens, context - 1)
        if not 0 < len(prompt) <= most:
            raise Invalid(f"{field} has {len(prompt)} tokens, and should have from 1 to {most}", field)
        if max(prompt) >= self._vocabulary:
            raise Invalid(
                f"{field} holds token {max(prompt)}, and the model knows only {self._vocabulary}", field
            )
        return prompt

    def _room(self, spec: GenerationRequest, left: int) -> int:
        field, asked, most = spec.fields[1], spec.max_new_tokens, self.limits.max_new_tokens
        if asked is not None and asked > most:
            raise Invalid(f"{field} is {asked}, and the limit is {most}", field)
        if asked is not None and asked > left:
            raise Invalid(f"{field} is {asked}, but the prompt leaves room for only {left}", field)
        return asked or min(most, left)


async def _end_with(request: Request, job: GenerationJob) -> None:
    """The server also reports a disconnect once the response is complete."""
    try:
        while (await request.receive())["type"] != "http.disconnect":
            pass
    finally:
        job.fail(HungUp("the client hung up"))
