"""The processes of a DHT node that we own: starting them, saying why they failed, and ending them."""

import concurrent.futures
import contextlib
import multiprocessing
import multiprocessing.util
import os
import re
import shutil
import signal
import threading
import time
from collections.abc import Sequence
from typing import Any

from experts import hosts, scratch
from experts.errors import SwarmError, UsageError, one_line
from experts.hosts import Location
from experts.secret import Secret, explain_mismatch
from experts.swarm.node import entry_point, lifetime
from experts.swarm.node.channel import ANSWER_TIMEOUT_S, LIVENESS_POLL_S, DhtChannel
from experts.swarm.node.peers import Peer
from experts.swarm.upstream import DHT, DHTNode, free_reply_lock

START_TIMEOUT_S = 20.0  # hivemind gives p2pd 15 s, and the first ping 3 s
BOOTSTRAP_S = 1.0  # hivemind's 3 s is spent in full whenever any node of the swarm is frozen
STOP_TIMEOUT_S = 3.0  # hivemind's own grace period


class _Refused(SwarmError):
    """It needs no further explanation."""


class OwnedDHT(DHT):  # type: ignore[misc]
    """A DHT whose process ignores the owner's signals and never outlives it."""

    def __init__(
        self, peers: Sequence[Peer], namespace: str, secret: Secret | None, place: Location, **options: Any
    ) -> None:
        self.namespace, self.secret, self.place = namespace, secret, place
        self.first_place, self._port = place, 0  # where p2pd listens, for good
        self.own_id = self.nearby_address = ""  # the second is for processes on this host
        self.own_address = ""  # empty if it takes no inbound connection
        self.addresses: list[str] = []
        self._owner_pid = os.getpid()
        self._sockets = scratch.subfolder()
        self._stopping = threading.RLock()
        self._at_exit: multiprocessing.util.Finalize[None] | None = None
        super().__init__([peer.address for peer in peers], start=False, **options)

    def start(self) -> None:
        # Blocked until the child has dropped the owner's handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            super().start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        # Unlike atexit, this also runs in multiprocessing's children, and before it joins daemons.
        self._at_exit = multiprocessing.util.Finalize(None, self.shutdown, exitpriority=0)

    def run(self) -> None:
        os.setpgid(0, 0)  # signals to the owner's group miss us, and one signal to ours reaches p2pd
        try:
            lifetime.detach(self._owner_pid, self._sockets)
            super().run()
        finally:
            lifetime.end()

    def await_start(self) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while True:
            dead = not self.is_alive()  # read first: its error may still be on the way
            with contextlib.suppress(concurrent.futures.TimeoutError):
                self.wait_until_ready(1.0 if dead else LIVENESS_POLL_S)
                break
            if dead or time.monotonic() > deadline:
                raise SwarmError("its process ended" if dead else f"not ready after {START_TIMEOUT_S:g} s")
        channel, (ip, public, *_) = DhtChannel.of(self), self.place
        channel.daemon_socket()
        self.own_id, port = channel.call(_describe, ANSWER_TIMEOUT_S)
        self.nearby_address = (
            f"{hosts.as_multiaddr('127.0.0.1' if hosts.is_wildcard(ip) else ip, port)}/p2p/{self.own_id}"
        )
        self._port = port
        self.move(self.place)
        fingerprint = self.secret.fingerprint if self.secret else ""
        if (
            self.initial_peers
            and (found := channel.call(entry_point.ask_greeting, ANSWER_TIMEOUT_S))
            and found[1] != fingerprint
        ):
            raise _Refused(f"the swarm at {found[0]} {explain_mismatch(self.secret, found[1])}")
        if public or self.place.exposed:
            channel.call(entry_point.offer_greeting, ANSWER_TIMEOUT_S, fingerprint=fingerprint)
        if self.place.exposed and public:
            channel.call(entry_point.offer_relay, ANSWER_TIMEOUT_S)

    def move(self, place: Location) -> None:
        listens = place.public and place.ip == self.first_place.ip
        self.own_address = (
            f"{hosts.as_multiaddr(place.public, self._port)}/p2p/{self.own_id}" if listens else ""
        )
        self.addresses = [self.own_address] if listens else list(self.initial_peers or ())
        self.place = place

    def shutdown(self) -> None:
        """End the node and all that serves it. Safe to repeat; does nothing in a forked child."""
        if os.getpid() != self._owner_pid:
            return
        with self._stopping:
            if self._at_exit is None:
                return
            DhtChannel.of(self).close()
            if self.is_alive():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self.pid, lifetime.STOP_SIGNAL)
                self.join(STOP_TIMEOUT_S)
            if self.is_alive():
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self.pid, signal.SIGKILL)
                self.kill()
                self.join(STOP_TIMEOUT_S)
            free_reply_lock()
            shutil.rmtree(self._sockets, ignore_errors=True)
            at_exit, self._at_exit = self._at_exit, None
            if at_exit is not None:
                at_exit.cancel()

    def terminate(self) -> None:
        self.shutdown()  # the process ignores SIGTERM


def launch(
    peers: Sequence[Peer],
    namespace: str,
    secret: Secret | None,
    place: Location,
    *,
    port: int,
    **options: Any,
) -> DHT:
    """Returns once it has joined. Raises SwarmError, with nothing left running, if it cannot."""
    if not isinstance(namespace, str):
        raise UsageError(f"namespace must be a str, not {namespace!r}")
    if multiprocessing.current_process().daemon:
        raise SwarmError("a daemonic process, such as a pool's worker, cannot start a DHT: use daemon=False")
    listening = [
        hosts.as_multiaddr(ip, port) for ip in ([place.ip, "0.0.0.0"] if place.ip == "::" else [place.ip])
    ]
    options = {
        "host_maddrs": listening,
        "bootstrap_timeout": BOOTSTRAP_S,
        "nat_port_map": False,
        "auto_nat": False,
        **options,
    }
    dht: OwnedDHT | None = None
    try:
        # On a thread of its own, the DHT sees neither the caller's event loop nor a Ctrl-C in mid-fork.
        with concurrent.futures.ThreadPoolExecutor(1, "experts-dht-start") as thread:
            dht = thread.submit(OwnedDHT, peers, namespace, secret, place, **options).result()
            thread.submit(dht.start).result()
        dht.await_start()
    except BaseException as error:
        if dht is not None:
            dht.shutdown()
        if not isinstance(error, Exception):
            raise
        raise SwarmError(_explain(error, peers, hosts.with_port(place.ip, port))) from None
    return dht


def _explain(error: Exception, peers: Sequence[Peer], where: str) -> str:
    cause = one_line(error) or type(error).__name__
    if isinstance(error, _Refused):
        return cause
    if clocks := re.search(r"local: ([\d.]+), peer: ([\d.]+)", cause):
        ahead_s = float(clocks[1]) - float(clocks[2])
        return (
            f"this machine's clock is {abs(ahead_s):.0f} s {'ahead of' if ahead_s > 0 else 'behind'} the "
            "entry point's, and a swarm needs them within 3 s: synchronise both, as with NTP"
        )
    if peers:
        return (
            f"cannot join through {', '.join(peer.address for peer in peers)} ({cause}): "
            "if that node was restarted its address has changed, so copy its 'ready peers=' address again"
        )
    return f"cannot start a DHT on {where} ({cause}): set HIVEMIND_LOGLEVEL=DEBUG to see why"


async def _describe(dht: DHT, node: DHTNode) -> tuple[str, int]:
    """The node's id, and the port that it listens on."""
    fixed = int(dht.kwargs["host_maddrs"][0].rpartition("/")[2])
    return str(node.peer_id), fixed or int((await node.get_visible_maddrs())[0]["tcp"])
