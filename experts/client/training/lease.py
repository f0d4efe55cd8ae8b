"""Renews a trainer's lease on its pools, and gives it up."""

import _thread
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress

from experts.client.training.coordinator import Coordinator
from experts.client.training.membership import Key
from experts.client.training.transport import Transport
from experts.errors import ExpertsError
from experts.wire.frames import Header, Op
from experts.wire.tcp import HEARTBEAT_S, SILENCE_S

_RESIGN_S = 1.0  # leaving must be quick, and the lease runs out anyway


class Heartbeat:
    """Beats from when it is made until `resign`."""

    def __init__(self, transport: Transport, coordinator: Coordinator) -> None:
        self._transport, self._coordinator = transport, coordinator
        self._stopped = threading.Event()
        threading.Thread(target=self._beat, name="experts-lease", daemon=True).start()

    def resign(self, uids: Iterable[str]) -> None:
        self._stopped.set()
        everyone = [(uid, key) for uid in uids for key in self._transport.servers(uid)]
        common = {**self._coordinator.pools.claim, "resign": True}
        with suppress(ExpertsError):
            self._transport.ask(Op.STATUS, common, {key: {} for key in everyone}, _RESIGN_S)

    def _beat(self) -> None:
        with suppress(RuntimeError):  # no thread can start once the interpreter is shutting down
            while not self._stopped.wait(HEARTBEAT_S):
                self._renew()

    def _renew(self) -> None:
        """Each server on a thread of its own, so that a frozen one does not cost us the others' leases."""
        common, orders = self._coordinator.heartbeat()
        by_server: dict[str, dict[Key, Header]] = {}
        for key, order in orders.items():
            by_server.setdefault(key[1], {})[key] = order

        def send(theirs: dict[Key, Header]) -> None:
            with suppress(ExpertsError):  # the next commit meets the same trouble, and reports it
                if not self._stopped.is_set():
                    self._transport.ask(Op.STATUS, common, theirs, 2 * SILENCE_S)

        for theirs in by_server.values():
            threading.Thread(target=send, args=[theirs], name="experts-lease", daemon=True).start()


def close_aside(close: Callable[[], None]) -> None:
    """Runs it on another thread, and waits for as long as resigning may take."""
    done = threading.Lock()
    done.acquire()

    def run() -> None:
        try:
            close()
        finally:
            done.release()

    try:
        _thread.start_new_thread(run, ())  # `Thread.start` takes a lock too
    except RuntimeError:  # the interpreter is shutting down, which ends the lease as well
        return
    done.acquire(timeout=_RESIGN_S)
