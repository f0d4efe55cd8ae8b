"""Joining a swarm, or starting one."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from experts import hosts
from experts.errors import ExpertsError, SwarmError, UsageError
from experts.hosts import Location
from experts.secret import find_secret
from experts.swarm.node.channel import ANSWER_TIMEOUT_S, DhtChannel
from experts.swarm.node.lookup import Signer
from experts.swarm.node.peers import answering, parse_peers
from experts.swarm.node.process import OwnedDHT, launch
from experts.swarm.upstream import DHT, P2P, DHTNode, PeerID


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
    return launch(answering(parsed), namespace, trust, Location(public=""), port=0, client_mode=True)


def start_node(
    peers: str | Sequence[str] = (),
    *,
    port: int = 0,
    identity: Path | None = None,
    namespace: str = "",
    host: str = Location().ip,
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
    return launch(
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
    if isinstance(dht, OwnedDHT):
        return list(dht.addresses)
    return DhtChannel.of(dht).call(_joinable, ANSWER_TIMEOUT_S)


def place_of(dht: DHT) -> Location:
    return dht.place if isinstance(dht, OwnedDHT) else Location()


def p2p_addresses(dht: DHT) -> tuple[str, ...]:
    """Its own and its relays', if other machines are meant to reach it."""
    if not place_of(dht).exposed:
        return ()
    return (dht.own_address or f"/p2p/{dht.own_id}", *dht.initial_peers)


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


async def _joinable(dht: DHT, node: DHTNode) -> list[str]:
    joinable = (dht.initial_peers or ()) if node.protocol.client_mode else await node.get_visible_maddrs()
    return [str(address) for address in joinable]
