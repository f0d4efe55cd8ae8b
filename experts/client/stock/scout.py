"""Keeps the stock replicas of one expert fresh, in the background."""

import contextlib
import logging
import queue
import threading
import time
import weakref
from collections.abc import Callable

from experts.client.stock.link import StockLink
from experts.errors import SwarmError
from experts.swarm import stock
from experts.swarm.node.channel import DhtChannel
from experts.swarm.records.discover import MAX_PERIOD_S, MIN_GAP_S, STOP_TIMEOUT_S

logger = logging.getLogger(__name__)

_ROUND_TRIP_S = 10.0  # hivemind's lookup may wait 3 s for each of a few silent nodes
_AT_ONCE = 4  # scouts that may be asking one DHT: the directory needs its share of the channel

_turns: "weakref.WeakKeyDictionary[DhtChannel, threading.Semaphore]" = weakref.WeakKeyDictionary()


class Scout:
    """Calls the method `deliver` after every round. Ends when stopped, or with that method's owner."""

    def __init__(
        self, channel: DhtChannel, uid: str, period_s: float, deliver: Callable[[list[StockLink]], None]
    ) -> None:
        self._channel = channel
        self._uid = uid
        self._period_s = max(MIN_GAP_S, min(period_s, MAX_PERIOD_S))
        self._links: dict[stock.Listing, StockLink] = {}
        self._expiries: dict[stock.Listing, float] = {}
        self._stop: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an Event, safe in a finalizer
        self._deliver = weakref.WeakMethod(deliver, self._stop.put)  # type: ignore[arg-type]
        self._turn = _turns.setdefault(channel, threading.Semaphore(_AT_ONCE))
        self._thread = threading.Thread(target=self._run, name="experts-scout", daemon=True)
        if not channel.forked:
            channel.stop_on_close(self)
            self._thread.start()

    def stop_thread(self) -> None:
        self._stop.put(None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(STOP_TIMEOUT_S)

    def _run(self) -> None:
        while True:
            if self._turn.acquire(timeout=_ROUND_TRIP_S):
                try:
                    for step in (self._look, self._question):
                        try:
                            step()
                        except SwarmError as error:
                            logger.debug("looking for hivemind servers failed: %s", error)
                finally:
                    self._turn.release()
            if deliver := self._deliver():
                deliver(list(self._links.values()))
                del deliver  # or its owner could never be freed
            if self._channel.ended:
                return
            with contextlib.suppress(queue.Empty):
                self._stop.get(timeout=self._period_s)
                return

    def _look(self) -> None:
        found, daemon = self._channel.call(stock.find, _ROUND_TRIP_S, uid=self._uid)
        for listing, expires in found.items():
            if listing in self._links or len(self._links) < stock.MAX_REPLICAS:
                self._links.setdefault(listing, StockLink(listing, daemon))
                self._expiries[listing] = expires

    def _question(self) -> None:
        """Of those in doubt. One whose record has expired stays while it answers: the DHT may be down."""
        now, asked_at = time.time(), time.monotonic()
        expired = {listing for listing, expires in self._expiries.items() if expires <= now}
        doubted = [key for key, link in self._links.items() if link.down or link.late or key in expired]
        answers = self._channel.call(stock.question, _ROUND_TRIP_S, listings=doubted) if doubted else []
        for listing, answer in zip(doubted, answers, strict=True):
            self._links[listing].hear(answer, asked_at)
            if listing in expired and self._links[listing].down:
                del self._links[listing], self._expiries[listing]
