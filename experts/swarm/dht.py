"""Joining a swarm, or starting one."""

import concurrent.futures
import contextlib
import multiprocessing
import multiprocessing.util
import os
import re
import signal
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from experts import hosts
from experts.errors import ExpertsError, SwarmError, UsageError
from experts.hosts import Place
from experts.secret import Secret, explain_mismatch, find_secret
from experts.swarm import greeting, lifetime, relays
from experts.swarm.channel import ANSWER_TIMEOUT_S, LIVENESS_POLL_S, Channel
from experts.swarm.peers import Peer, answering, parse_peers
from experts.swarm.signing import Signer
from experts.swarm.upstream import DHT, P2P, DHTNode, PeerID, free_reply_lock

START_TIMEOUT_S = 20.0  # hivemind gives p2pd 15 s, and the first ping 3 s
BOOTSTRAP_S = 1.0  # hivemind's 3 s is spent in full whenever any node of the swarm is frozen
STOP_TIMEOUT_S = 3.0  # hivemind's own grace period


def connect(
    peers: str | Sequence[str] | None = None,
    *,
    namespace: str = "",
    secret: str | None = None,
    secret_file: str | os.PathLike[str] | None = None,
) -> DHT:
    """Join a swarm as a client, which stores nothing and may leave at any time.

    `peers` holds addresses, separated by commas or white space; None reads `EXPERTS_PEERS`. One live peer
    is enough. The swarm secret may also come from `EXPERTS_SECRET`. Raises UsageError for a missing or
    malformed address or secret, and SwarmError when no peer answers or its secret or clock differs from ours.
    The DHT ends with `shutdown()`, or with this process.
    """
    parsed = parse_peers(os.environ.get("EXPERTS_PEERS", "") if peers is None else peers)
    if not parsed:
        raise UsageError("no peers given: pass the address that follows 'ready peers=', or set EXPERTS_PEERS")
    trust = find_secret(secret, secret_file)
    return _start(answering(parsed), namespace, trust, Place(public=""), port=0, client_mode=True)


def start_node(
    peers: str | Sequence[str] = (),
    *,
    port: int = 0,
    identity: Path | None = None,
    namespace: str = "",
    host: str = Place().ip,
    announce: str | None = None,
    secret_file: str | os.PathLike[str] | None = None,
    open_to_all: bool = False,
) -> DHT:
    """Start a full node. With no peers it is the first of a new swarm.

    `identity` is a key file, made if it is missing; with a fixed `port` it keeps the node's address the
    same across restarts. A host or a peer off loopback needs a secret, or `open_to_all`.
    Raises as `connect` does, and SwarmError for a taken port or a bad key file.
    """
    parsed, secret = parse_peers(peers), find_secret(file=secret_file)
    place = hosts.locate(host, announce, [peer.host for peer in parsed])
    if place.exposed:
        what = f"listening as {place.public}" if place.public else "joining a distant peer"
        hosts.require_consent(what, open_to_all or secret is not None)
    port = _check_port(place.ip, port, choose=announce is not None)
    own_id = None if identity is None else _load_identity(Path(identity))
    try:
        live = answering(parsed) if parsed else []
    except SwarmError:
        if any(peer.peer_id != own_id for peer in parsed):
            raise
        live = []  # a fleet's shared settings name the entry point to itself
    if twin := next((peer for peer in live if peer.peer_id == own_id), None):
        raise SwarmError(
            f"the identity in {identity} is in use by {twin.address}: give each node its own file"
        )
    options: dict[str, Any] = {"record_validators": [Signer(secret)] if secret else []}
    if announce is not None:
        options["announce_maddrs"] = [hosts.as_multiaddr(place.public, port)]
    return _start(
        live,
        namespace,
        secret,
        place,
        port=port,
        identity_path=None if identity is None else str(identity),
        check_if_identity_free=False,  # the check starts a second p2pd, with port mapping on
        **options,
    )


def addresses(dht: DHT) -> list[str]:
    """Addresses through which others can join: a full node's own, or those that a client joined through."""
    if isinstance(dht, _OwnedDHT):
        return list(dht.addresses)
    return Channel.of(dht).call(_joinable, ANSWER_TIMEOUT_S)


def place_of(dht: DHT) -> Place:
    return dht.place if isinstance(dht, _OwnedDHT) else Place()


def p2p_addresses(dht: DHT) -> tuple[str, ...]:
    """Its own and its relays', if other machines are meant to reach it."""
    if not place_of(dht).exposed:
        return ()
    return (dht.addresses[0] if dht.place.public else f"/p2p/{dht.own_id}", *dht.initial_peers)


class _Refused(SwarmError):
    """It needs no further explanation."""


class _OwnedDHT(DHT):  # type: ignore[misc]
    """A DHT whose process ignores the owner's signals and never outlives it."""

    def __init__(
        self, peers: Sequence[Peer], namespace: str, secret: Secret | None, place: Place, **options: Any
    ) -> None:
        self.namespace, self.secret, self.place = namespace, secret, place
        self.own_id = self.nearby_address = ""  # the second is for processes on this host
        self.addresses: list[str] = []
        self._owner_pid = os.getpid()
        self._daemon_socket: str | None = None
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
            lifetime.detach(self._owner_pid)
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
        channel, (ip, public, _) = Channel.of(self), self.place
        self._daemon_socket = channel.daemon_socket()
        self.own_id, port = channel.call(_describe, ANSWER_TIMEOUT_S)
        self.nearby_address = (
            f"{hosts.as_multiaddr('127.0.0.1' if hosts.is_wildcard(ip) else ip, port)}/p2p/{self.own_id}"
        )
        self.addresses = (
            [f"{hosts.as_multiaddr(public, port)}/p2p/{self.own_id}"] if public else list(self.initial_peers)
        )
        fingerprint = self.secret.fingerprint if self.secret else ""
        if (
            self.initial_peers
            and (found := channel.call(greeting.ask, ANSWER_TIMEOUT_S))
            and found[1] != fingerprint
        ):
            raise _Refused(f"the swarm at {found[0]} {explain_mismatch(self.secret, found[1])}")
        if public or self.place.exposed:
            channel.call(greeting.offer, ANSWER_TIMEOUT_S, fingerprint=fingerprint)
        if self.place.exposed and public:
            channel.call(relays.offer, ANSWER_TIMEOUT_S)

    def shutdown(self) -> None:
        """End the node and all that serves it. Safe to repeat; does nothing in a forked child."""
        if os.getpid() != self._owner_pid:
            return
        with self._stopping:
            if self._at_exit is None:
                return
            Channel.of(self).close()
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
            if self._daemon_socket is not None:
                lifetime.remove_sockets(self._daemon_socket)
            at_exit, self._at_exit = self._at_exit, None
            if at_exit is not None:
                at_exit.cancel()

    def terminate(self) -> None:
        self.shutdown()  # the process ignores SIGTERM


def _start(
    peers: Sequence[Peer], namespace: str, secret: Secret | None, place: Place, *, port: int, **options: Any
) -> DHT:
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
    dht: _OwnedDHT | None = None
    try:
        # On a thread of its own, the DHT sees neither the caller's event loop nor a Ctrl-C in mid-fork.
        with concurrent.futures.ThreadPoolExecutor(1, "experts-dht-start") as thread:
            dht = thread.submit(_OwnedDHT, peers, namespace, secret, place, **options).result()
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
    cause = " ".join(str(error).split()) or type(error).__name__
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


def _check_port(ip: str, port: int, choose: bool) -> int:
    """With `choose`, 0 becomes a port that is free now: p2pd cannot announce one that it has yet to pick."""
    if not isinstance(port, int) or not 0 <= port < 65536:
        raise UsageError(f"port {port!r} is not between 0 and 65535")
    try:
        # Without SO_REUSEPORT, so that another libp2p node counts as taking the port.
        with hosts.listen(ip, port, "port, or 0 for a free one") as probe:
            return int(probe.getsockname()[1]) if choose or ip == "::" else port
    except ExpertsError as error:
        raise SwarmError(str(error)) from None


def _load_identity(path: Path) -> str:
    """The peer id of the key in `path`, which is made if it is missing."""
    try:
        if not path.exists():
            path.touch(mode=0o600)  # hivemind restricts the file only after writing the key
            P2P.generate_identity(str(path))
        key = path.read_bytes() if path.is_file() else b""
    except OSError as error:
        raise SwarmError(
            f"cannot use the identity file {path} ({error.strerror}): choose another path"
        ) from None
    try:
        return str(PeerID.from_identity(key).to_base58())
    except Exception:  # from protobuf or from cryptography
        raise SwarmError(
            f"{path} is not an identity file: name a new file, and a key is made there"
        ) from None


async def _describe(dht: DHT, node: DHTNode) -> tuple[str, int]:
    """The node's id, and the port that it listens on."""
    fixed = int(dht.kwargs["host_maddrs"][0].rpartition("/")[2])
    return str(node.peer_id), fixed or int((await node.get_visible_maddrs())[0]["tcp"])


async def _joinable(dht: DHT, node: DHTNode) -> list[str]:
    joinable = (dht.initial_peers or ()) if node.protocol.client_mode else await node.get_visible_maddrs()
    return [str(address) for address in joinable]
