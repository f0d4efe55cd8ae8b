"""Asks servers themselves what they host: a record outlives a killed server, and proves no path to it."""

import math
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from experts.errors import ExpertsError
from experts.wire.frames import Header, Op
from experts.wire.link import Link
from experts.wire.messages import field, optional

_AT_ONCE = 64  # so that even many silent servers cost one timeout


class Hosted(NamedTuple):
    """The last three are empty unless the server has `--auto`."""

    keeping: dict[str, str]  # identities by expert; none once it is stopping
    leaving: dict[str, str]
    sizes: dict[str, int]  # of its candidates, in bytes
    budget: int
    target: Mapping[str, frozenset[str]]  # if it leads


def ask_hosted(
    links: Iterable[Link], timeout_s: float, deadline: float = math.inf
) -> tuple[dict[str, Hosted], dict[str, str]]:
    """By server id, the answers, and why the others gave none. Each gets `timeout_s`, within `deadline`."""
    answers, faults = {}, {}

    def ask(link: Link) -> None:
        try:
            reply = link.request(Op.PING, {"hosted": True}, (), min(time.monotonic() + timeout_s, deadline))
            answers[link.server_id] = _read(reply.header)
        except ExpertsError as error:
            faults[link.server_id] = str(error)

    with ThreadPoolExecutor(_AT_ONCE, "experts-ask") as threads:
        list(threads.map(ask, set(links)))
    return answers, faults


def placing(sizes: dict[str, int], budget: int, target: Mapping[str, frozenset[str]]) -> Header:
    """An `--auto` server's part of its answer."""
    return {"sizes": sizes, "budget": budget, "target": {key: sorted(uids) for key, uids in target.items()}}


def _read(header: Header) -> Hosted:
    sizes, target = (optional(header, name, dict) or {} for name in ("sizes", "target"))
    return Hosted(
        field(header, "keeping", dict),
        field(header, "leaving", dict),
        {uid: field(sizes, uid, int) for uid in sizes},
        optional(header, "budget", int) or 0,
        {key: frozenset(map(str, field(target, key, list))) for key in target},
    )
