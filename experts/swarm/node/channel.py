"""The one way to talk to a DHT's process: under a lock, with a deadline, and never from a forked child."""

import concurrent.futures
import functools
import os
import threading
import time
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from experts import scratch
from experts.errors import SwarmError, UsageError
from experts.secret import Secret, find_secret
from experts.swarm.node import lifetime, rejoin
from experts.swarm.upstream import DHT, DHTNode, make_reads_block, patch_node

MAX_UNANSWERED = 16  # each holds two descriptors until the DHT reads it; a healthy one has two or three
ANSWER_TIMEOUT_S = 10.0  # for a question that needs no peer: only a starved machine gets near it
LIVENESS_POLL_S = 0.1  # a DHT that dies does not fail its futures, so waiters look

T = TypeVar("T")

_channels: "weakref.WeakKeyDictionary[DHT, DhtChannel]" = weakref.WeakKeyDictionary()


class DhtChannel:
    """One per DHT. It does not keep the DHT alive."""

    def __init__(self, dht: DHT) -> None:
        self.namespace: str = getattr(dht, "namespace", "")
        self.secret: Secret | None = dht.secret if hasattr(dht, "secret") else find_secret()
        self._daemon_socket: str | None = None
        self._dht = weakref.ref(dht)
        self._pid = os.getpid() if _is_our_child(dht) else None
        self._lock = threading.Lock()
        self._unanswered: list[concurrent.futures.Future[Any]] = []
        self._closed = False
        self._on_close: weakref.WeakSet[Any] = weakref.WeakSet()

    @staticmethod
    def of(dht: DHT) -> "DhtChannel":
        if not isinstance(dht, DHT):
            raise UsageError(f"dht must be a hivemind.DHT, such as connect(peers) returns, not {dht!r}")
        return _channels.get(dht) or _channels.setdefault(dht, DhtChannel(dht))

    @property
    def forked(self) -> bool:
        """Whether the DHT belongs to another process."""
        return self._pid != os.getpid()

    @property
    def ended(self) -> bool:
        """Whether the DHT will never answer this process again."""
        dht = self._dht()
        if self._closed or self.forked or dht is None:
            return True
        try:
            return dht.exitcode is not None
        except ValueError:  # Process.close() was called
            return True

    def daemon_socket(self) -> str:
        """The file through which p2pd takes requests. Raises SwarmError."""
        self._daemon_socket = self._daemon_socket or self.call(_find_daemon, ANSWER_TIMEOUT_S)
        return self._daemon_socket

    def stop_on_close(self, worker: Any) -> None:
        """Have `close` call `worker.stop_thread()`, if the worker is still around."""
        self._on_close.add(worker)

    def close(self) -> None:
        self._closed = True
        for worker in list(self._on_close):
            worker.stop_thread()
        self._unanswered = []

    def call(self, work: Callable[..., Awaitable[T]], timeout_s: float, **kwargs: Any) -> T:
        """Run `work(dht, node, **kwargs)` in the DHT's process. Every failure is a SwarmError."""
        if self.forked:
            raise SwarmError("this DHT belongs to the process that made it: call connect() in this one")
        deadline = time.monotonic() + timeout_s
        request = functools.partial(_serve, work=work, owner_pid=os.getpid(), kwargs=kwargs)
        reply: concurrent.futures.Future[tuple[T, str | None]] = concurrent.futures.Future()
        if not self.ended:
            # A write to the pipe can block for good, and Ctrl-C must not tear one. Also, a future made
            # on the caller's thread would take hold of the caller's event loop.
            threading.Thread(
                target=self._send, args=(request, reply, deadline), name="experts-dht-send", daemon=True
            ).start()
        while not reply.done():
            if self.ended:
                raise SwarmError("the DHT has been shut down: call connect() again")
            if (left_s := deadline - time.monotonic()) <= 0:
                raise SwarmError(f"the DHT did not answer in {timeout_s:.3g} s: check that its peers are up")
            concurrent.futures.wait([reply], min(left_s, LIVENESS_POLL_S))
        result, fault = reply.result()
        if fault is not None:
            raise SwarmError(f"the DHT failed: {fault}")
        return result

    def _send(self, request: Any, reply: concurrent.futures.Future[Any], deadline: float) -> None:
        if not self._lock.acquire(timeout=max(0.0, deadline - time.monotonic())):
            return
        try:
            self._unanswered = [future for future in self._unanswered if not future.done()]
            if len(self._unanswered) < MAX_UNANSWERED and (dht := self._dht()) is not None:
                scratch.folder()  # where the future will have its socket
                make_reads_block(dht)
                future = dht.run_coroutine(request, return_future=True)
                self._unanswered.append(future)
                future.add_done_callback(lambda done: reply.set_result(done.result()))
        except Exception as error:
            reply.set_result((None, repr(error)))
        finally:
            self._lock.release()


async def _serve(
    dht: DHT, node: DHTNode, *, work: Callable[..., Awaitable[T]], owner_pid: int, kwargs: dict[str, Any]
) -> tuple[T | None, str | None]:
    try:
        lifetime.adopt(node, owner_pid)
        patch_node(node)
        rejoin.start(dht, node)
        return await work(dht, node, **kwargs), None
    except Exception as error:  # hivemind would print its traceback
        return None, repr(error)


async def _find_daemon(dht: DHT, node: DHTNode) -> str:
    return str(node.p2p.daemon_listen_maddr["unix"])


def _is_our_child(dht: DHT) -> bool:
    try:
        dht.is_alive()
    except AssertionError:  # how multiprocessing says that it is another process's child
        return False
    except ValueError:  # ours, and closed
        pass
    return True
