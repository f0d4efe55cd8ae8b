"""Reads and checks a request's JSON, and writes server-sent events."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any, ClassVar, TypeVar

from fastapi import Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from starlette.requests import ClientDisconnect

from experts.gateway.problems import HungUp, Invalid, Problem

B = TypeVar("B", bound="Body")

MAX_STOPS, MAX_STOP_CHARS = 16, 256  # OpenAI allows 4
_READ_S = 30.0  # for a whole body

Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARS)]],
    Field(max_length=MAX_STOPS),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]
Temperature = Annotated[float, Field(ge=0, le=100)]
TopP = Annotated[float, Field(ge=0, le=1)]
TopK = Annotated[int, Field(ge=0, lt=2**31)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
Count = Annotated[int, Field(ge=1, lt=2**31)]


class Body(BaseModel):
    """A field that is null counts as absent. So does an unknown one that asks for nothing."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    neutral: ClassVar[dict[str, object]] = {}  # values of unsupported fields that change nothing
    ignored: ClassVar[frozenset[str]] = frozenset()  # fields that are not about the text

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, given: Any) -> Any:
        def matters(key: str, value: Any) -> bool:
            if key in cls.model_fields:
                return value is not None
            return bool(value) and key not in cls.ignored and value != cls.neutral.get(key)

        return (
            {key: value for key, value in given.items() if matters(key, value)}
            if isinstance(given, dict)
            else given
        )


async def read(request: Request, kind: type[B], max_bytes: int) -> B:
    """Whatever its Content-Type says, since curl's default is a form."""
    try:
        value = json.loads(await asyncio.wait_for(_read_bytes(request, max_bytes), _READ_S))
        json.dumps(value, ensure_ascii=False).encode()  # refuses half a surrogate pair
    except asyncio.TimeoutError:
        raise Invalid(f"the body did not arrive within {_READ_S:g} s", status=408) from None
    except ClientDisconnect:
        raise HungUp("the client hung up") from None
    except (ValueError, RecursionError) as error:
        raise Invalid(f"the body is not valid JSON: {error!s:.200}") from None
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))[:100] or "the body"
        words = {
            "missing": "is missing",
            "extra_forbidden": "is not supported",
            "model_type": "should be an object",
        }
        why = (
            words.get(first["type"])
            or f"is {first['input']!r:.60}: {first['msg'].removeprefix('Input ').lower()}"
        )
        raise Invalid(f"{field} {why}", field) from None


async def _read_bytes(request: Request, max_bytes: int) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise Invalid(f"the body is over the limit of {max_bytes} bytes", status=413)
    return bytes(body)


def seed_or_random(seed: int | None) -> int:
    return secrets.randbits(48) if seed is None else seed  # JavaScript can hold it exactly


def stream(
    events: AsyncIterator[Any], error_body: Callable[[Problem], Any], last: str = ""
) -> StreamingResponse:
    """A failure after the first event can only be told as one more."""

    async def lines() -> AsyncIterator[str]:
        try:
            async for event in events:
                yield f"data: {json.dumps(event)}\n\n"
        except Problem as problem:
            yield f"data: {json.dumps(error_body(problem))}\n\n"
        if last:
            yield f"data: {last}\n\n"

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(lines(), media_type="text/event-stream", headers=headers)
