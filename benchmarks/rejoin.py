"""How soon a swarm is whole again after its entry point has been down for a long time.

    python benchmarks/rejoin.py [--outage 360]

An entry point and two servers run as commands, and a client looks up their pool throughout. The entry point
is killed, and started again on its old address. Times count from its ready line. Exits 1 if one is over 10 s.
"""

import argparse
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from commands import EXPERTS, await_ready, running

from experts import connect
from experts.errors import SwarmError
from experts.swarm.node.channel import ANSWER_TIMEOUT_S, DhtChannel
from experts.swarm.records.discover import Directory
from experts.swarm.upstream import DHT, DHTNode

TARGET_S = 10.0
GIVE_UP_S = 330.0  # beyond the longest time for which libp2p shuns an address


def make() -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Linear(8, 8)


async def neighbours(dht: DHT, node: DHTNode) -> list[str]:
    return [str(peer) for peer in node.protocol.routing_table.peer_id_to_uid]


def await_all(checks: dict[str, Callable[[], bool]], start: float) -> dict[str, float]:
    """When each check first held."""
    times_s: dict[str, float] = {}
    while len(times_s) < len(checks) and time.monotonic() < start + GIVE_UP_S:
        for name, check in checks.items():
            with suppress(SwarmError):
                if name not in times_s and check():
                    times_s[name] = time.monotonic() - start
        time.sleep(0.2)
    return {name: times_s.get(name, float("inf")) for name in checks}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--outage", type=float, default=360.0, help="seconds")
    outage_s = parser.parse_args().outage
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with ExitStack() as stack:
        key = Path(stack.enter_context(tempfile.TemporaryDirectory()), "key")
        command = [*EXPERTS, "dht", "--identity", str(key)]
        with running(*command) as entry:
            address = await_ready(entry)["peers"]
            serve = [*EXPERTS, "serve", "ffn.0", "--module", f"{__file__}:make", "--peers", address]
            for server in [stack.enter_context(running(*serve)) for _ in range(2)]:
                await_ready(server)
            stack.callback((client := connect(address)).shutdown)
            stack.callback(Directory.of(client).watch("ffn.0", lambda _: None, 2.0).close)
            time.sleep(5)
        time.sleep(outage_s)
        *_, port, _, entry_id = address.split("/")
        await_ready(stack.enter_context(running(*command, "--port", port)))
        start = time.monotonic()
        stack.callback((newcomer := connect(address)).shutdown)

        def sees_both(dht: DHT) -> bool:
            return len(Directory.of(dht).pools(1.0).get("ffn.0", [])) == 2

        def knows(dht: DHT) -> list[str]:
            return DhtChannel.of(dht).call(neighbours, ANSWER_TIMEOUT_S)

        checks = {
            "a new client sees both servers' records": lambda: sees_both(newcomer),
            "and has both servers as neighbours": lambda: sees_both(newcomer) and len(knows(newcomer)) == 3,
            "the old client has the entry point as a neighbour": lambda: entry_id in knows(client),
        }
        times_s = await_all(checks, start)
    print(f"After an outage of {outage_s:g} s:")
    for name, time_s in times_s.items():
        print(f"{time_s:6.1f} s  {name}")
    sys.exit(max(times_s.values()) > TARGET_S)


if __name__ == "__main__":
    main()
