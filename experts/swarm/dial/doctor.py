"""Says why a peer cannot be reached: each entry point, and then each server by each carrier."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress

from experts.errors import ExpertsError, SwarmError, few
from experts.swarm.dial import Dialer, reach
from experts.swarm.node.peers import Peer, answering
from experts.swarm.records import ReplicaRecord
from experts.swarm.records.discover import Directory
from experts.swarm.upstream import DHT
from experts.wire import frames
from experts.wire.frames import Op
from experts.wire.link import Link
from experts.wire.tcp import SILENCE_S, Channel

_AT_ONCE = 32  # so that a few silent servers cost one timeout
_MIXED_POOLS = 8  # a server's other experts mostly differ for the same reason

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
    for pool in (pools := directory.pools().values()):
        for record in pool:
            servers.setdefault(record.id, []).append(record)
    if directory.complaint:
        yield "FAIL", directory.complaint
    if not servers:
        yield "note", "no server is listed in this namespace"
    with ThreadPoolExecutor(_AT_ONCE, "experts-doctor") as threads:
        yield from threads.map(lambda records: _examine_server(dht, records), servers.values())
        yield from filter(None, threads.map(lambda pool: _examine_pool(dht, pool), _some_mixed(pools)))


def _some_mixed(pools: Iterable[Sequence[ReplicaRecord]]) -> list[list[ReplicaRecord]]:
    """A replica of each identity, for the first few pools that have several."""
    kinds = ({one.identity: one for one in pool if one.protocol == frames.VERSION} for pool in pools)
    return [list(kind.values()) for kind in kinds if len(kind) > 1][:_MIXED_POOLS]


def _examine_pool(dht: DHT, kinds: list[ReplicaRecord]) -> Finding | None:
    """Names what sets them apart. Servers send digests, since an attribute may be private."""
    answers = {}
    for record in kinds:
        asked = {"aspects": True, "parts": [{"uid": record.uid, "identity": record.identity}]}
        with suppress(ExpertsError, LookupError, TypeError, ValueError):  # the server has its own finding
            link = reach(dht, record.id, record.address, record.p2p)
            reply = link.request(Op.PING, asked, (), time.monotonic() + SILENCE_S)
            answers[record.id] = dict(reply.header["aspects"][0])
    if len(answers) < 2:
        return None
    first, *others = answers.values()
    names = {name for one in others for name in first | one if first.get(name) != one.get(name)}
    if "code, arguments or shapes" in names:
        names.discard("weights")  # their digest includes that one
    return "note", (
        f"the replicas of {kinds[0].uid} on {few(list(answers))} differ in {few(sorted(map(str, names)))}, "
        "so a client uses only one kind. Name what does not change the numbers in identity_ignores"
    )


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
