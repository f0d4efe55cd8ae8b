"""The dashboard's routes. Each answers from the latest snapshot, so none waits on the swarm."""

import json
import shlex
from collections.abc import Callable, Sequence
from importlib.resources import files

from fastapi import FastAPI, HTTPException, Response
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import JSONResponse

from experts.dashboard import prometheus
from experts.dashboard.snapshot import Snapshot
from experts.dashboard.view import pool_view, view_of

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
# Any member of the swarm chooses the names on the page. Trusted types make the browser refuse them as HTML.
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def make_app(latest: Callable[[], Snapshot], namespace: str, peers: Sequence[str], secret: bool) -> FastAPI:
    """The last three say how a server would join this swarm, which an empty page shows."""
    app = FastAPI(openapi_url=None)
    app.add_middleware(GZipMiddleware, compresslevel=1)
    static = {
        file.name.removesuffix("index.html"): (file.read_bytes(), kind)
        for file in (files("experts.dashboard") / "static").iterdir()
        if (kind := _TYPES.get(file.name.rpartition(".")[2]))
    }
    flags = ["--peers", ",".join(peers), *["--namespace", namespace] * bool(namespace)]
    join = shlex.join(flags + ["--secret-file", "FILE"] * secret)

    def fresh() -> Snapshot:
        # An empty list would drop every target, and old metrics would pass for new ones.
        if (snapshot := latest()).error:
            raise HTTPException(503, snapshot.error)
        return snapshot

    @app.get("/targets")
    def targets() -> Response:
        return JSONResponse(prometheus.targets(fresh()), headers=_HEADERS)

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(prometheus.metrics(fresh()), headers=_HEADERS, media_type=prometheus.CONTENT_TYPE)

    @app.get("/view")
    def view(pool: str | None = None) -> Response:
        snapshot = latest()
        chosen = None if pool is None else pool_view(pool, {pool: snapshot.pools.get(pool, [])})
        body = {**vars(view_of(snapshot)), "namespace": namespace, "join": join, "chosen": chosen}
        return Response(json.dumps(body, default=vars), headers=_HEADERS, media_type="application/json")

    @app.get("/{path:path}")
    def page(path: str) -> Response:
        if path not in static:
            raise HTTPException(404)
        return Response(static[path][0], headers=_HEADERS, media_type=static[path][1])

    return app
