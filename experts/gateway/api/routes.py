"""Puts the routes together behind the access check, with those that tell how the gateway is doing."""

import dataclasses
import time
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from experts.errors import few
from experts.gateway.api import hugging_face, open_ai
from experts.gateway.api.access import Access
from experts.gateway.problems import Invalid, Problem, Unavailable
from experts.gateway.service import Gateway

_RETRY_AFTER_S = 1  # a place in the batch frees up about this often


def make_app(gateway: Gateway, access: Access) -> ASGIApp:
    async def guard(request: Request) -> None:
        request.state.arrived = time.monotonic()
        access.check(request.scope["path"], request.headers)
        if request.method == "POST":  # before the body is read, so that a flood costs little
            gateway.engine.check()

    app = FastAPI(dependencies=[Depends(guard)], openapi_url=None)
    app.add_middleware(
        CORSMiddleware,
        allow_origins=access.origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["Retry-After"],
    )
    app.include_router(hugging_face.routes(gateway))
    app.include_router(open_ai.routes(gateway))
    app.add_exception_handler(Problem, _explain)
    app.add_exception_handler(HTTPException, _explain)

    @app.get("/health")
    async def health() -> Response:
        if missing := gateway.decoder.missing():
            raise Unavailable(f"no server has {few(missing)}")
        return JSONResponse({"status": "ok"})

    @app.get("/info")
    async def info() -> Response:
        about = {
            "model_id": gateway.name,
            "version": version("balanced-experts"),
            "max_total_tokens": gateway.context,
        }
        return JSONResponse(about | dataclasses.asdict(gateway.limits))

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(gateway.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def counted(scope: Scope, receive: Receive, send: Send) -> None:
        async def count_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":  # only known paths, so that labels stay bounded
                gateway.metrics.responses.labels(
                    scope["route"].path_format if "route" in scope else "other", message["status"]
                ).inc()
            await send(message)

        await app(scope, receive, count_and_send)

    return counted


async def _explain(request: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        error = Invalid(f"{request.method} {request.url.path:.100}: {error.detail}", status=error.status_code)
    error_body = open_ai.error_body if request.url.path.startswith("/v1/") else hugging_face.error_body
    headers = {503: {"Retry-After": str(_RETRY_AFTER_S)}, 401: {"WWW-Authenticate": "Bearer"}}
    return JSONResponse(error_body(error), error.status, headers.get(error.status))
