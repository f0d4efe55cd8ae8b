"""Says why a peer cannot be reached: each entry point, and then each server by each carrier."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

from experts.errors import ExpertsError, SwarmError
from experts.swarm.dial import Dialer
from experts.swarm.node.peers import Peer, answering
from experts.swarm.records import ReplicaRecord
from experts.swarm.records.discover import Directory
from experts.swarm.upstream import DHT
from experts.wire import frames
from experts.wire.frames import Op
from experts.wire.link import Link
from experts.wire.tcp import SILENCE_S, Channel

_AT_ONCE = 32  # so that a few silent servers cost one timeout

Finding = tuple[str, str]  # "ok", "note" or "FAIL", and what was found


def examine(peers: list[Peer], joined: AbstractContextManager[DHT]) -> Iterator[Finding]:
    """Entering `joined` connects to the swarm. Raises only UsageError."""
    reached = False
    for peer in peers:
        try:
            reached = bool(answering([peer]))
            yield "ok", f"{peer.address} answers"
        except SwarmError as error:
            yield "FAIL", str(error)
    if not reached:
        return
    try:
        with joined as dht:
            yield "ok", "joined: the clock and the secret agree with the entry point's"
            yield from _examine_servers(dht)
    except SwarmError as error:
        yield "FAIL", str(error)


def _examine_servers(dht: DHT) -> Iterator[Finding]:
    directory, servers = Directory.of(dht), dict[str, list[ReplicaRecord]]()
    for pool in directory.pools().values():
        for record in pool:
            servers.setdefault(record.id, []).append(record)
    if directory.complaint:
        yield "FAIL", directory.complaint
    if not servers:
        yield "note", "no server is listed in this namespace"
    with ThreadPoolExecutor(_AT_ONCE, "experts-doctor") as threads:
        yield from threads.map(lambda records: _examine_server(dht, records), servers.values())


def _examine_server(dht: DHT, records: list[ReplicaRecord]) -> Finding:
    record = records[0]
    more = f" and {len(records) - 1} more" if records[1:] else ""
    name = f"server {record.id} on {record.hostname} ({record.uid}{more})"
    if record.protocol != frames.VERSION:
        versions = f"protocol version {record.protocol}, and this release speaks {frames.VERSION}"
        return "FAIL", f"{name} speaks {versions}: upgrade the older side"
    dialer, faults = Dialer(dht, record.address, record.p2p), []
    carriers = {"directly": dialer.direct, "through libp2p": dialer.through_libp2p}
    if not record.address[0]:
        del carriers["directly"]
        faults.append("it listens only on its own loopback")
    for how, dial in carriers.items():
        try:
            answer = f"{name} answers {how} in {_ping_s(record, dial) * 1000:.1f} ms"
        except ExpertsError as error:
            faults.append(str(error))
        else:
            return ("note", f"{answer}, which is slower: {faults[0]}") if faults else ("ok", answer)
    advice = "Check that it runs, its --host and --announce, and firewalls"
    return "FAIL", f"{name}: {'; '.join(faults)}. {advice}"


def _ping_s(record: ReplicaRecord, dial: Callable[[float], Channel]) -> float:
    link = Link(record.id, record.address, lambda deadline, _: dial(deadline))
    for _ in range(2):  # the first also dials
        started = time.monotonic()
        link.request(Op.PING, {}, (), started + SILENCE_S)
    return time.monotonic() - started
