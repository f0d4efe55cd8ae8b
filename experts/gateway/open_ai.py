"""The routes of OpenAI's API, under /v1."""

import secrets
import time
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BeforeValidator, Field

from experts.gateway import bodies
from experts.gateway.problems import Problem
from experts.gateway.sampling import Sampling
from experts.gateway.service import Gateway, GenerationRequest

_COMPLETION_TOKENS = 16  # OpenAI's default

Penalty = Annotated[float, Field(ge=-2, le=2)]


def _joined(content: Any) -> Any:
    """Content may come as a list of parts, of which only text is supported."""
    parts: list[Any] = content if isinstance(content, list) else [None]
    if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        return "\n".join(part["text"] for part in parts)
    return content


class StreamOptions(bodies.Body):
    include_usage: bool = False


class Common(bodies.Body):
    neutral: ClassVar[dict[str, object]] = {
        "n": 1,
        "best_of": 1,
        "response_format": {"type": "text"},
        "tool_choice": "none",
    }
    ignored: ClassVar[frozenset[str]] = frozenset({"user", "metadata", "store", "service_tier"})

    model: Any = None
    max_tokens: bodies.Count | None = None
    temperature: bodies.Temperature = 1.0
    top_p: bodies.TopP = 1.0
    top_k: bodies.TopK = 0
    repetition_penalty: bodies.RepetitionPenalty = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    seed: bodies.Seed | None = None
    stop: bodies.Stops = []  # noqa: RUF012
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def sampling(self) -> Sampling:
        penalties = (self.repetition_penalty, self.presence_penalty, self.frequency_penalty)
        return Sampling(
            self.temperature, self.top_k, self.top_p, *penalties, bodies.seed_or_random(self.seed)
        )


class Completion(Common):
    prompt: Annotated[str, BeforeValidator(lambda v: v[0] if isinstance(v, list) and len(v) == 1 else v)]
    echo: bool = False


class Message(bodies.Body):
    ignored: ClassVar[frozenset[str]] = frozenset({"name"})

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_joined)]


class Chat(Common):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: bodies.Count | None = None


def error_body(problem: Problem) -> dict[str, Any]:
    kind = "invalid_request_error" if problem.status < 500 else "server_error"
    return {"error": {"message": str(problem), "type": kind, "param": problem.field, "code": problem.kind}}


def routes(gateway: Gateway) -> APIRouter:
    router, started = APIRouter(prefix="/v1"), int(time.time())

    async def respond(
        request: Request,
        body: Common,
        spec: GenerationRequest,
        kind: str,
        content: Callable[[str, bool], dict[str, Any]],
    ) -> Response:
        """`content` gives a choice's own fields, from some text and whether that is the first."""
        answer = await gateway.answer(request, spec)
        head = {
            "id": f"cmpl-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": answer.model,
        }

        def reply(text: str, first: bool, finish: str | None) -> dict[str, Any]:
            reason = finish and ("length" if finish == "length" else "stop")
            return {
                **head,
                "choices": [{"index": 0, **content(text, first), "logprobs": None, "finish_reason": reason}],
            }

        def usage(count: int) -> dict[str, int]:
            read = answer.prompt_tokens
            return {"prompt_tokens": read, "completion_tokens": count, "total_tokens": read + count}

        async def events() -> AsyncIterator[dict[str, Any]]:
            count = 0
            async for token in answer.tokens:
                count += 1
                if token.text or token.finish or count == 1:
                    yield reply(token.text, count == 1, token.finish)
            if body.stream_options.include_usage:
                yield {**head, "choices": [], "usage": usage(count)}

        if body.stream:
            return bodies.stream(events(), error_body, "[DONE]")
        tokens = [token async for token in answer.tokens]
        whole = reply("".join(token.text for token in tokens), True, tokens[-1].finish)
        return JSONResponse({**whole, "usage": usage(len(tokens))})

    @router.post("/completions")
    async def complete(request: Request) -> Response:
        body = await bodies.read(request, Completion, gateway.limits.max_body_bytes)
        count = body.max_tokens or min(_COMPLETION_TOKENS, gateway.limits.max_new_tokens)
        spec = GenerationRequest(
            body.prompt, count, body.sampling(), body.stop, False, ("prompt", "max_tokens"), body.model
        )
        return await respond(
            request,
            body,
            spec,
            "text_completion",
            lambda text, first: {"text": body.prompt * (first and body.echo) + text},
        )

    @router.post("/chat/completions")
    async def chat(request: Request) -> Response:
        body = await bodies.read(request, Chat, gateway.limits.max_body_bytes)
        messages = [
            {"role": m.role.replace("developer", "system"), "content": m.content} for m in body.messages
        ]
        field = "max_completion_tokens" if body.max_completion_tokens else "max_tokens"
        spec = GenerationRequest(
            messages, getattr(body, field), body.sampling(), body.stop, False, ("messages", field), body.model
        )

        def content(text: str, first: bool) -> dict[str, Any]:
            return {
                "delta" if body.stream else "message": {
                    **({"role": "assistant"} if first else {}),
                    "content": text,
                }
            }

        return await respond(request, body, spec, "chat.completion" + ".chunk" * body.stream, content)

    @router.get("/models")
    async def models() -> Response:
        entry = {"object": "model", "created": started, "owned_by": "balanced-experts"}
        return JSONResponse({"object": "list", "data": [{"id": name, **entry} for name in gateway.models]})

    return router
