"""The replicas that take no calls for a while, since a client got NaN or inf from them alone."""

import logging
import threading
import time
from collections.abc import Callable, Iterable

from experts.errors import few

logger = logging.getLogger(__name__)

FIRST_S = 600.0  # not for good: unlike devices can overflow on different inputs
_LONGEST_S = 24 * 3600.0


class LeftOut:
    """Each time in a row lasts twice as long as the one before. Any thread may use it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.terms: dict[str, tuple[float, float]] = {}  # by uid: when its latest ends, and how long it is
        self.on_change: Callable[[list[str]], None] = lambda uids: None  # must not block
        self._clock, self._lock = clock, threading.Lock()

    def add(self, uids: Iterable[str]) -> None:
        with self._lock:
            now = self._clock()
            new = [uid for uid in dict.fromkeys(uids) if not self.why(uid)]
            for uid in new:
                until, last_s = self.terms.get(uid, (now, 0.0))
                term_s = min(2 * last_s, _LONGEST_S) if last_s and now < until + _LONGEST_S else FIRST_S
                self.terms[uid] = (now + term_s, term_s)
        if new:
            logger.warning("leaving out %s: a client got NaN or inf here, and not elsewhere", few(new))
            self.on_change(new)

    def why(self, uid: str) -> str:
        """Empty if the replica takes calls."""
        if (term := self.terms.get(uid)) is None or self._clock() >= term[0]:
            return ""
        return f"it gave NaN or inf where another replica did not, and is out for {term[1] / 60:g} minutes"
