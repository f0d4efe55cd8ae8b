"""One prefix's signed records on a real DHT node, written and read by a second. No server runs."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import psutil

from experts import connect
from experts.errors import SwarmError
from experts.secret import new_secret
from experts.swarm.node import lookup
from experts.swarm.node.channel import DhtChannel
from experts.swarm.node.dht import addresses, start_node
from experts.swarm.records import ReplicaRecord, layout
from experts.swarm.records.discover import Directory
from experts.swarm.upstream import DHT, DHTID, DHTNode
from experts.wire import frames
from scaling.timing import Row, cpu_s

SERVERS = (50, 500, 5000)
STEP = 1000  # records in one write, and between attempts to find the most that can be read
MOST = 20_000
REPEATS = 20  # in one request to the DHT's process, so that the request costs little beside them
TIMEOUT_S = 30.0
KEY = layout.prefix_key("", "ffn.")


def sample_record(dht: DHT, at: int) -> ReplicaRecord:
    """As long as that of a server on a LAN with one entry point."""
    p2p = f"/ip4/127.10.10.10/tcp/40000/p2p/{dht.own_id}"
    return ReplicaRecord(
        uid="ffn.0",
        id=f"{at:08x}",
        address=("127.10.10.10", 40001),
        identity="f" * 16,
        protocol=frames.VERSION,
        started=1.0 + at,
        capacity=1000.0 * 2 ** (at % 3),
        backward_capacity=500.0,
        hostname=f"gpu-node-{at:05}",
        p2p=(p2p, p2p),
    )


def measure() -> Iterator[Row | str]:
    with ExitStack() as stack:
        secret_file = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "secret"
        secret_file.touch(0o600)
        secret_file.write_text(new_secret())
        stack.callback((holder := start_node(secret_file=secret_file)).shutdown)
        stack.callback((dht := connect(addresses(holder), secret_file=secret_file)).shutdown)
        costs = []
        for start, servers in zip((0, *SERVERS), SERVERS, strict=False):
            _publish(dht, range(start, servers))
            costs.append(_costs_s(dht, holder, servers))
        for work in costs[0]:
            yield Row(work, "servers of a prefix", SERVERS, [own[work] for own in costs])
        servers, nbytes = SERVERS[-1], DhtChannel.of(holder).call(_stored_bytes, TIMEOUT_S)
        each = nbytes / servers
        while servers < MOST:
            _publish(dht, range(servers, servers + STEP))
            if _count(dht) < servers + STEP:
                break
            servers += STEP
        yield f"A record takes {each:.0f} bytes. The most that were read, in steps of {STEP:,}: {servers:,}."


def _costs_s(dht: DHT, holder: DHT, servers: int) -> dict[str, float]:
    channel, holding = DhtChannel.of(dht), _processes(holder)

    def read() -> None:
        assert _count(dht) == servers

    def refresh(walk: bool) -> None:
        channel.call(_refresh, TIMEOUT_S, write=_write(dht, 0), walk=walk)

    return {
        "a record of a lookup, in the client": cpu_s(read, _processes(dht)) / servers,
        "a record of a lookup, in a holder": cpu_s(lambda: _fetch(dht), holding, ours=False) / servers,
        "a refresh, in a holder": cpu_s(lambda: refresh(False), holding, ours=False) / REPEATS,
        "a refresh after a walk, in a holder": cpu_s(lambda: refresh(True), holding, ours=False) / REPEATS,
    }


def _processes(dht: DHT) -> list[psutil.Process]:
    process = psutil.Process(dht.pid)
    return [process, *process.children()]


def _write(dht: DHT, at: int) -> lookup.Write:
    record = sample_record(dht, at)
    return lookup.Write(KEY, record.id, layout.encode([record]), time.time() + 600)


def _publish(dht: DHT, servers: Sequence[int]) -> None:
    channel = DhtChannel.of(dht)
    index = lookup.Write(layout.index_key(""), "ffn.", b"", time.time() + 600)
    for start in range(0, len(servers), STEP):
        writes = [index, *(_write(dht, at) for at in servers[start : start + STEP])]
        channel.call(lookup.write, TIMEOUT_S, writes=writes, secret=channel.secret)


def _count(dht: DHT) -> int:
    try:
        return len(Directory.of(dht).pools().get("ffn.0", ()))
    except SwarmError:
        return 0


def _fetch(dht: DHT) -> None:
    DhtChannel.of(dht).call(_read_and_drop, TIMEOUT_S)


async def _read_and_drop(dht: DHT, node: DHTNode) -> None:
    """A lookup as its holder sees it. Checking the records would only make the run longer."""
    (holder,) = node.protocol.routing_table.peer_id_to_uid
    assert await node.protocol.call_find(holder, [DHTID.generate(source=KEY)])


async def _refresh(dht: DHT, node: DHTNode, *, write: lookup.Write, walk: bool) -> None:
    for _ in range(REPEATS):
        if walk:
            lookup._routes.clear()
        later = write._replace(expires=time.time() + 600)
        assert await lookup.write(dht, node, writes=[later], secret=dht.secret)


async def _stored_bytes(dht: DHT, node: DHTNode) -> int:
    return len(node.protocol.serializer.dumps(node.protocol.storage.get(DHTID.generate(source=KEY)).value))
