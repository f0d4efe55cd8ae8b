"""Puts the gateway's routes together, behind its key, with one way to word each failure."""

import dataclasses
import hmac
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from experts.errors import few
from experts.gateway import hugging_face, open_ai
from experts.gateway.problems import Invalid, Problem, Unauthorized, Unavailable
from experts.gateway.service import Service

_RETRY_AFTER_S = 1  # a place in the batch frees up about this often


def make_app(service: Service, api_key: str | None) -> ASGIApp:
    async def guard(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        right = hmac.compare_digest(given.strip().encode("latin-1"), (api_key or "").encode())
        if api_key and request.url.path != "/health" and not (scheme.lower() == "bearer" and right):
            raise Unauthorized("the API key is missing or wrong: send it as 'Authorization: Bearer KEY'")
        if request.method == "POST":  # before the body is read, so that a flood costs little
            service.engine.check()

    app = FastAPI(dependencies=[Depends(guard)], openapi_url=None)
    app.include_router(hugging_face.routes(service))
    app.include_router(open_ai.routes(service))
    app.add_exception_handler(Problem, _explain)
    app.add_exception_handler(HTTPException, _explain)

    @app.get("/health")
    async def health() -> Response:
        if missing := service.decoder.missing():
            raise Unavailable(f"no server has {few(missing)}")
        return JSONResponse({"status": "ok"})

    @app.get("/info")
    async def info() -> Response:
        about = {
            "model_id": service.name,
            "version": version("balanced-experts"),
            "max_total_tokens": service.context,
        }
        return JSONResponse(about | dataclasses.asdict(service.limits))

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def counted(scope: Scope, receive: Receive, send: Send) -> None:
        async def count_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":  # only known paths, so that labels stay bounded
                service.metrics.responses.labels(
                    scope["path"] if "route" in scope else "other", message["status"]
                ).inc()
            await send(message)

        await app(scope, receive, count_and_send)

    return counted


async def _explain(request: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        status, problem = (
            error.status_code,
            Invalid(f"{request.method} {request.url.path:.100}: {error.detail}"),
        )
    else:
        status, problem = error.status, error
    word = open_ai.word if request.url.path.startswith("/v1/") else hugging_face.word
    headers = {503: {"Retry-After": str(_RETRY_AFTER_S)}, 401: {"WWW-Authenticate": "Bearer"}}
    return JSONResponse(word(problem), status, headers.get(status))
