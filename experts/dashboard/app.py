"""The dashboard's routes. Each answers from the latest snapshot, so none waits on the swarm."""

import json
from collections.abc import Callable
from importlib.resources import files

from fastapi import FastAPI, HTTPException, Response
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import JSONResponse

from experts.dashboard import prometheus
from experts.dashboard.snapshot import Snapshot
from experts.dashboard.view import pool_view, view_of

_FILES = {
    "": ("index.html", "text/html"),
    "page.css": ("page.css", "text/css"),
    "page.js": ("page.js", "text/javascript"),
    "dom.js": ("dom.js", "text/javascript"),
    "icon.svg": ("icon.svg", "image/svg+xml"),
}
# Any member of the swarm chooses the names on the page. Trusted types make the browser refuse them as HTML.
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def make_app(latest: Callable[[], Snapshot], namespace: str = "") -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_middleware(GZipMiddleware, compresslevel=1)
    folder = files("experts.dashboard") / "static"
    static = {path: ((folder / name).read_bytes(), kind) for path, (name, kind) in _FILES.items()}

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
        body = {**vars(view_of(snapshot)), "namespace": namespace, "chosen": chosen}
        return Response(json.dumps(body, default=vars), headers=_HEADERS, media_type="application/json")

    @app.get("/{path:path}")
    def page(path: str) -> Response:
        if path not in static:
            raise HTTPException(404)
        return Response(static[path][0], headers=_HEADERS, media_type=static[path][1])

    return app
