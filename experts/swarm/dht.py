"""Joining a swarm, or starting one."""

import concurrent.futures
import contextlib
import multiprocessing
import multiprocessing.util
import os
import signal
import socket
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from experts.errors import SwarmError, UsageError
from experts.swarm import lifetime
from experts.swarm.channel import LIVENESS_POLL_S, Channel
from experts.swarm.peers import Peer, answering, parse_peers
from experts.swarm.upstream import DHT, P2P, DHTNode, PeerID, free_reply_lock

HOST = "127.0.0.1"
START_TIMEOUT_S = 20.0  # hivemind gives p2pd 15 s, and the first ping 3 s
BOOTSTRAP_S = 1.0  # hivemind's 3 s is spent in full whenever any node of the swarm is frozen
ANSWER_TIMEOUT_S = 10.0  # for a question that needs no peer: only a starved machine gets near it
STOP_TIMEOUT_S = 3.0  # hivemind's own grace period


def connect(peers: str | Sequence[str] | None = None, *, namespace: str = "") -> DHT:
    """Join a swarm as a client, which stores nothing and may leave at any time.

    `peers` holds addresses, separated by commas or white space; None reads `EXPERTS_PEERS`. One live peer
    is enough. Raises UsageError for a missing, malformed or non-loopback address, and SwarmError when no
    peer answers. The DHT ends with `shutdown()`, or with this process.
    """
    parsed = parse_peers(os.environ.get("EXPERTS_PEERS", "") if peers is None else peers)
    if not parsed:
        raise UsageError("no peers given: pass the address that follows 'ready peers=', or set EXPERTS_PEERS")
    return _start(answering(parsed), namespace, port=0, client_mode=True)


def start_node(
    peers: str | Sequence[str] = (), *, port: int = 0, identity: Path | None = None, namespace: str = ""
) -> DHT:
    """Start a full node on 127.0.0.1. With no peers it is the first of a new swarm.

    `identity` is a key file, made if it is missing; with a fixed `port` it keeps the node's address the
    same across restarts. Raises as `connect` does, and SwarmError for a taken port or a bad key file.
    """
    parsed = parse_peers(peers)
    _check_port(port)
    own_id = None if identity is None else _load_identity(Path(identity))
    live = answering(parsed) if parsed else []
    if twin := next((peer for peer in live if peer.peer_id == own_id), None):
        raise SwarmError(
            f"the identity in {identity} is in use by {twin.address}: give each node its own file"
        )
    return _start(
        live,
        namespace,
        port=port,
        identity_path=None if identity is None else str(identity),
        check_if_identity_free=False,  # the check starts a second p2pd, with port mapping on
    )


def addresses(dht: DHT) -> list[str]:
    """Addresses through which others can join: a full node's own, or those that a client joined through."""
    if isinstance(dht, _OwnedDHT):
        return list(dht.addresses)
    return Channel.of(dht).call(_describe, ANSWER_TIMEOUT_S)[0]


class _OwnedDHT(DHT):  # type: ignore[misc]
    """A DHT whose process ignores the owner's signals and never outlives it."""

    def __init__(self, peers: Sequence[Peer], namespace: str, **options: Any) -> None:
        self.namespace = namespace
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
        self.addresses, self._daemon_socket = Channel.of(self).call(_describe, ANSWER_TIMEOUT_S)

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


def _start(peers: Sequence[Peer], namespace: str, *, port: int, **options: Any) -> DHT:
    if not isinstance(namespace, str):
        raise UsageError(f"namespace must be a str, not {namespace!r}")
    if multiprocessing.current_process().daemon:
        raise SwarmError("a daemonic process, such as a pool's worker, cannot start a DHT: use daemon=False")
    options.update(
        host_maddrs=[f"/ip4/{HOST}/tcp/{port}"],
        bootstrap_timeout=BOOTSTRAP_S,
        nat_port_map=False,
        auto_nat=False,
    )
    dht: _OwnedDHT | None = None
    try:
        # On a thread of its own, the DHT sees neither the caller's event loop nor a Ctrl-C in mid-fork.
        with concurrent.futures.ThreadPoolExecutor(1, "experts-dht-start") as thread:
            dht = thread.submit(_OwnedDHT, peers, namespace, **options).result()
            thread.submit(dht.start).result()
        dht.await_start()
    except BaseException as error:
        if dht is not None:
            dht.shutdown()
        if not isinstance(error, Exception):
            raise
        raise SwarmError(_explain(error, peers, port)) from None
    return dht


def _explain(error: Exception, peers: Sequence[Peer], port: int) -> str:
    cause = " ".join(str(error).split()) or type(error).__name__
    if peers:
        return (
            f"cannot join through {', '.join(peer.address for peer in peers)} ({cause}): "
            "if that node was restarted its address has changed, so copy its 'ready peers=' address again"
        )
    return f"cannot start a DHT on {HOST}:{port} ({cause}): set HIVEMIND_LOGLEVEL=DEBUG to see why"


def _check_port(port: int) -> None:
    if not isinstance(port, int) or not 0 <= port < 65536:
        raise UsageError(f"port {port!r} is not between 0 and 65535")
    # Without SO_REUSEPORT, so that another libp2p node counts as taking the port.
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError as error:
            raise SwarmError(
                f"cannot listen on {HOST}:{port} ({error.strerror}): choose another port, or 0 for a free one"
            ) from None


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


async def _describe(dht: DHT, node: DHTNode) -> tuple[list[str], str]:
    """The addresses to join through, and p2pd's socket file."""
    joinable = (dht.initial_peers or ()) if node.protocol.client_mode else await node.get_visible_maddrs()
    return [str(address) for address in joinable], node.p2p.daemon_listen_maddr["unix"]
