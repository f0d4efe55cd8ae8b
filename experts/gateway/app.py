"""Starts a gateway: loads the model, and puts its routes behind the API key."""

import dataclasses
import hmac
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from experts.client.expert import BalancedRemoteExpert
from experts.errors import UsageError, few
from experts.gateway import hugging_face, open_ai
from experts.gateway.adapter import ServedAdapters, read_flags
from experts.gateway.decoders import decoder_for
from experts.gateway.limits import Limits
from experts.gateway.problems import Invalid, Problem, Unavailable
from experts.gateway.service import Gateway
from experts.http import HttpServer
from experts.models.decoding import load_for_decoding
from experts.models.tokenizer import load_tokenizer

_DRAIN_S = 20  # with the servers' own ending, under the 30 s that Kubernetes and Slurm allow

_RETRY_AFTER_S = 1  # a place in the batch frees up about this often


@contextmanager
def open_gateway(
    http: HttpServer,
    name: str,
    limits: Limits,
    api_key: str | None = None,
    adapters: Sequence[str] = (),
    **loading: Any,
) -> Iterator[Gateway]:
    """Serves the model until the `with` ends. `loading` holds the options of `load_for_decoding`."""
    if name in (folders := read_flags(adapters)):
        raise UsageError(f"--adapter: {name} is the name of the model itself")
    model = load_for_decoding(name, **loading)
    tokenizer, decoder = load_tokenizer(name), decoder_for(model, ServedAdapters(model, folders))
    decoder.await_lookup()
    gateway = Gateway(name, model, tokenizer, decoder, limits)
    try:
        http.start(_make_app(gateway, api_key), _DRAIN_S)
        yield gateway
    finally:
        http.close()
        gateway.engine.close()
        for module in model.modules():  # FastAPI caches the endpoints, so the model is never collected
            if isinstance(module, BalancedRemoteExpert):
                module.close()


def _make_app(gateway: Gateway, api_key: str | None) -> ASGIApp:
    async def guard(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        right = hmac.compare_digest(given.strip().encode("latin-1"), (api_key or "").encode())
        if api_key and request.scope["path"] != "/health" and not (scheme.lower() == "bearer" and right):
            raise Invalid(
                "the API key is missing or wrong: send it as 'Authorization: Bearer KEY'", status=401
            )
        if request.method == "POST":  # before the body is read, so that a flood costs little
            gateway.engine.check()

    app = FastAPI(dependencies=[Depends(guard)], openapi_url=None)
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
                    scope["path"] if "route" in scope else "other", message["status"]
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
