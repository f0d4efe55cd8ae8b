"""Times the way to a server, on a connection of its own, so that no call has to find out."""

import time
from collections.abc import Iterator
from contextlib import closing, suppress

from experts.errors import ExpertsError
from experts.wire import frames
from experts.wire.frames import Frame, Op
from experts.wire.link import Link, new_id

_NEAR_S = 0.002  # a quicker ping times the two hosts' schedulers more than the way between them
_PINGS = 5  # noise only adds time, so the quickest counts


def distances_s(link: Link, deadline: float) -> Iterator[float]:
    """The shortest round trip so far, after each answer: 0 for a server that is near. Never raises."""
    with suppress(ExpertsError), closing(link.dial(deadline, True)) as lane:
        least_s = float("inf")
        for _ in range(_PINGS):
            ping = frames.encode(Frame(Op.PING, new_id(), {"server": link.server_id, "client": "ping"}))
            sent_at = time.monotonic()
            lane.send(ping, deadline)
            lane.receive_body(lane.receive_head(deadline), deadline)
            if (least_s := min(least_s, time.monotonic() - sent_at)) < _NEAR_S:
                yield 0.0
                return
            yield least_s
