"""Reads and checks a request's JSON, and writes server-sent events."""

import asyncio
import dataclasses
import json
import logging
import secrets
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any, ClassVar, TypeVar

from fastapi import Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from starlette.requests import ClientDisconnect

from experts.gateway.limits import Limits
from experts.gateway.problems import HungUp, Invalid, Problem
from experts.gateway.sampling import Sampling

logger = logging.getLogger(__name__)

B = TypeVar("B", bound="Body")

MAX_STOPS, MAX_STOP_CHARS = 16, 256  # OpenAI allows 4
_READ_S = 30.0  # for a whole body

Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARS)]],
    Field(max_length=MAX_STOPS),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]
Temperature = Annotated[float, Field(ge=0, le=100)]
Share = Annotated[float, Field(ge=0, le=1)]
TopK = Annotated[int, Field(ge=-1, lt=2**31)]  # -1 and 0 keep all
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
Count = Annotated[int, Field(ge=1, lt=2**31)]


class Body(BaseModel):
    """A field that is null counts as absent. An unknown one is refused, unless it is [] or {}."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    neutral: ClassVar[dict[str, object]] = {}  # values of unsupported fields that change nothing
    ignored: ClassVar[frozenset[str]] = frozenset()  # fields that are not about the text

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, given: Any) -> Any:
        known = {field.alias or name for name, field in cls.model_fields.items()}

        def matters(key: str, value: Any) -> bool:
            if key in known:
                return value is not None
            return key not in cls.ignored and value not in (None, [], {}, cls.neutral.get(key))

        return (
            {key: value for key, value in given.items() if matters(key, value)}
            if isinstance(given, dict)
            else given
        )


async def read(request: Request, kind: type[B], limits: Limits) -> B:
    """Whatever its Content-Type says, since curl's default is a form."""
    try:
        value = json.loads(await asyncio.wait_for(_read_bytes(request, limits.max_body_bytes), _READ_S))
        json.dumps(value, ensure_ascii=False).encode()  # refuses half a surrogate pair
    except asyncio.TimeoutError:
        raise Invalid(f"the body did not arrive within {_READ_S:g} s", status=408) from None
    except ClientDisconnect:
        raise HungUp("the client hung up") from None
    except (ValueError, RecursionError) as error:
        raise Invalid(f"the body is not valid JSON: {error!s:.200}") from None
    try:
        return await asyncio.to_thread(kind.model_validate, value)  # long lists take seconds
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))[:100] or "the body"
        words = {
            "missing": "is missing",
            "extra_forbidden": "is not supported",
            "model_type": "should be an object",
        }
        rule = first["msg"].removeprefix("Input ").removeprefix("Value error, ")
        why = words.get(first["type"]) or f"is {first['input']!r:.60}: {rule[:1].lower()}{rule[1:]}"
        raise Invalid(f"{field} {why}", field) from None


async def _read_bytes(request: Request, max_bytes: int | None) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if max_bytes is not None and len(body) > max_bytes:
            raise Invalid(f"the body is over --max-body-bytes, which is {max_bytes} bytes", status=413)
    return bytes(body)


def sampling_of(body: Body, defaults: Sampling, **rest: Any) -> Sampling:
    """The body's fields that Sampling has by the same name, over the model's own."""
    given = body.model_dump(include={one.name for one in dataclasses.fields(Sampling)}, exclude_none=True)
    seed = secrets.randbits(48)  # JavaScript can hold it exactly
    return dataclasses.replace(defaults, **{"seed": seed, **given, **rest})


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
        except Exception:  # or the client would take half an answer for a whole one
            logger.exception("a stream failed")
            yield f"data: {json.dumps(error_body(Problem('the gateway failed: see its log')))}\n\n"
        if last:
            yield f"data: {last}\n\n"

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(lines(), media_type="text/event-stream", headers=headers)
