"""The routes of OpenAI's API, under /v1."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from experts.gateway.api import bodies
from experts.gateway.api.open_ai_bodies import Chat, Common, Completion
from experts.gateway.api.open_ai_choices import ChatChoice, Json, TextChoice
from experts.gateway.chat.grammar import Grammar
from experts.gateway.chat.turn import Turn
from experts.gateway.problems import Invalid, Problem, TooLong
from experts.gateway.service import Gateway, GenerationRequest

_COMPLETION_TOKENS = 16  # OpenAI's default


def error_body(problem: Problem) -> Json:
    kind = "invalid_request_error" if problem.status < 500 else "server_error"
    code = "context_length_exceeded" if isinstance(problem, TooLong) else problem.kind
    return {"error": {"message": str(problem), "type": kind, "param": problem.field, "code": code}}


def routes(gateway: Gateway) -> APIRouter:
    router, started = APIRouter(prefix="/v1"), int(time.time())

    @router.post("/completions")
    async def complete(request: Request) -> Response:
        body = await bodies.read(request, Completion, gateway.limits)
        if body.echo and body.logprobs is not None:
            raise Invalid("echo cannot go with logprobs: a prompt's logprobs are not supported", "echo")
        gateway.check_answers(len(body.prompt) * body.n)
        prompts = [
            await gateway.encode(one, body.add_special_tokens) if isinstance(one, str) else one
            for one in body.prompt
        ]
        for prompt in prompts:
            gateway.check_tokens(prompt, "prompt")
        constraint = None
        if (schema := body.response_format.wanted()) is not None:
            grammar = Grammar({})
            constraint = await gateway.grammars.compile(
                grammar.finish(grammar.json(schema)), "response_format"
            )
        count, fields = body.max_tokens, ("prompt", "max_tokens")
        spec = _spec(
            gateway,
            body,
            body.logprobs or 0,
            prompts,
            count,
            fields,
            constraint=constraint,
            usual_new_tokens=_COMPLETION_TOKENS,
        )
        bytes_of = None if body.logprobs is None else gateway.grammars.bytes_of
        echoes = [
            "" if not body.echo else one if isinstance(one, str) else gateway.tokenizer.decode(one)
            for one in body.prompt
        ]
        choices = [TextChoice(echo, bytes_of) for echo in echoes for _ in range(body.n)]
        return await _respond(gateway, request, body, spec, "text_completion", choices)

    @router.post("/chat/completions")
    async def chat(request: Request) -> Response:
        body = await bodies.read(request, Chat, gateway.limits)
        if body.top_logprobs and not body.logprobs:
            raise Invalid("top_logprobs needs logprobs to be true", "top_logprobs")
        gateway.check_answers(body.n)
        options = body.turn_options()
        tools = [{"type": "function", "function": tool.function.described()} for tool in body.tools]
        prompt = await asyncio.to_thread(
            gateway.template.encode,
            body.history(),
            [] if options.choice == "none" else tools,
            gateway.template.variables_for(body.reasoning_effort) | body.chat_template_kwargs,
            body.add_generation_prompt is not False and not options.continues,
            options.continues,
        )
        turn, constraint = Turn(gateway.template, gateway.tokenizer, prompt, options), None
        if turn.constrained:
            at_fault = "tools" if options.schema is None else "response_format"
            constraint = await turn.compile(gateway.grammars, at_fault)
        field = "max_completion_tokens" if body.max_completion_tokens else "max_tokens"
        spec = _spec(
            gateway,
            body,
            body.top_logprobs,
            [prompt],
            getattr(body, field),
            ("messages", field),
            constraint=constraint,
            continues=options.continues,
        )
        bytes_of = gateway.grammars.bytes_of if body.logprobs else None
        choices = await asyncio.to_thread(
            lambda: [ChatChoice(turn.reader(spec.ends), bytes_of) for _ in range(body.n)]
        )
        return await _respond(
            gateway, request, body, spec, "chat.completion" + ".chunk" * body.stream, choices
        )

    def describe(name: str) -> Json:
        about = {"object": "model", "created": started, "owned_by": "balanced-experts"}
        return {"id": name, **about, "max_model_len": gateway.context}

    @router.get("/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": list(map(describe, gateway.models))})

    @router.get("/models/{name:path}")
    async def model(name: str) -> Response:
        return JSONResponse(describe(gateway.adapter_for(name) or gateway.name))

    return router


def _spec(
    gateway: Gateway,
    body: Common,
    top_logprobs: int,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int | None,
    fields: tuple[str, str],
    **rest: Any,
) -> GenerationRequest:
    if body.ignore_eos and rest["constraint"]:
        raise Invalid("ignore_eos cannot go with a schema, after which nothing may come", "ignore_eos")
    sampling = body.sampling(gateway.sampling, top_logprobs)
    gateway.check_tokens(list(sampling.logit_bias), "logit_bias")
    gateway.check_tokens(body.stop_token_ids, "stop_token_ids")
    return GenerationRequest(
        prompts,
        max_new_tokens,
        sampling,
        fields,
        ends=frozenset([*body.stop_token_ids, *(() if body.ignore_eos else gateway.ends)]),
        model=body.model,
        copies=body.n,
        stops=body.stop,
        keep_stop=body.include_stop_str_in_output,
        skip_special=body.skip_special_tokens,
        **rest,
    )


async def _respond(
    gateway: Gateway,
    request: Request,
    body: Common,
    spec: GenerationRequest,
    kind: str,
    choices: Sequence[TextChoice | ChatChoice],
) -> Response:
    answer, written = await gateway.answer(request, spec), 0
    head = {
        "id": f"cmpl-{secrets.token_hex(12)}",
        "object": kind,
        "created": int(time.time()),
        "model": answer.model,
    }

    async def chunks() -> AsyncIterator[tuple[int, Json]]:
        nonlocal written
        async for index, token in answer.tokens:
            written += 1
            if chunk := choices[index].chunk(token):
                yield index, chunk

    def usage() -> Json:
        read, cached = (
            sum(map(len, spec.prompts)),
            sum(job.cached_tokens for job in answer.jobs[:: spec.copies]),
        )
        counts = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        return {**counts, "prompt_tokens_details": {"cached_tokens": cached}}

    async def events() -> AsyncIterator[Json]:
        async for index, chunk in chunks():
            yield {**head, "choices": [{"index": index, **chunk}]}
        if body.stream_options.include_usage:
            yield {**head, "choices": [], "usage": usage()}

    if body.stream:
        return bodies.stream(events(), error_body, "[DONE]")
    parts: list[list[Json]] = [[] for _ in choices]
    async for index, chunk in chunks():
        parts[index].append(chunk)
    whole = [{"index": index, **choice.whole(parts[index])} for index, choice in enumerate(choices)]
    return JSONResponse({**head, "choices": whole, "usage": usage()})
