"""The dashboard's routes. Each answers from the latest snapshot, so none waits on the swarm."""

from collections.abc import Callable

from fastapi import FastAPI, HTTPException, Response
from fastapi.responses import JSONResponse

from experts.dashboard import prometheus
from experts.dashboard.memory import Snapshot


def make_app(latest: Callable[[], Snapshot], namespace: str = "") -> FastAPI:
    app = FastAPI(openapi_url=None)

    def fresh() -> Snapshot:
        # An empty list would drop every target, and old metrics would pass for new ones.
        if (snapshot := latest()).error:
            raise HTTPException(503, snapshot.error)
        return snapshot

    @app.get("/targets")
    def targets() -> Response:
        return JSONResponse(prometheus.targets(fresh()))

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(prometheus.metrics(fresh()), media_type=prometheus.CONTENT_TYPE)

    return app
