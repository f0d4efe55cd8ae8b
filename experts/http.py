"""Serves an ASGI app from a thread, for as long as its owner wants."""

import threading
import time
from typing import Any

import uvicorn

from experts.closing import Closing
from experts.errors import ExpertsError
from experts.hosts import listen, with_port

MAX_CONNECTIONS = 2048  # past this uvicorn answers 503 by itself
_START_S = 30.0  # uvicorn needs milliseconds; this is for a loaded machine
_JOIN_S = 5.0  # beyond the drain


class HttpServer(Closing):
    def __init__(self, host: str, port: int, flag: str = "--port or --host") -> None:
        """Takes the port at once, so that a taken one fails before any slow start-up work."""
        self._sock = listen(host, port, flag)
        self.port: int = self._sock.getsockname()[1]
        self.url = f"http://{with_port(host, self.port)}"
        self._running: tuple[uvicorn.Server, threading.Thread] | None = None

    def start(self, app: Any, drain_s: int) -> None:
        config = uvicorn.Config(
            app,
            loop="asyncio",
            lifespan="off",
            log_config=None,
            access_log=False,
            limit_concurrency=MAX_CONNECTIONS,
            timeout_graceful_shutdown=drain_s,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=[[self._sock]], name="experts-http", daemon=True)
        self._running, deadline = (server, thread), time.monotonic() + _START_S
        thread.start()
        while not server.started:
            if not thread.is_alive() or time.monotonic() > deadline:
                raise ExpertsError(f"the HTTP server at {self.url} did not start")
            time.sleep(0.01)

    def close(self) -> None:
        """Takes no new requests, and gives those that it has the drain time."""
        if self._running:
            (server, thread), self._running = self._running, None
            server.should_exit = True
            thread.join((server.config.timeout_graceful_shutdown or 0) + _JOIN_S)
        self._sock.close()
