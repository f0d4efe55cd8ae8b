"""Host names and listening sockets. No torch here, so that a mistaken flag fails at once."""

import ipaddress
import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from experts.errors import ExpertsError, UsageError


def is_loopback(host: str) -> bool:
    """Names other than localhost are never resolved."""
    return ip.is_loopback if (ip := _as_ip(host)) else host == "localhost"


def with_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int, flag: str = "--port or --host") -> socket.socket:
    """Raises ExpertsError. `::` takes IPv4 too."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=1024, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        reason = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
        raise ExpertsError(
            f"cannot listen on {with_port(host, port)}: {reason}; choose another {flag}"
        ) from None


class Location(NamedTuple):
    """Where a node listens, and what it tells others."""

    ip: str = "127.0.0.1"
    public: str = "127.0.0.1"  # an address or a name; empty if it takes no inbound connection
    exposed: bool = False  # other machines can reach it, if only through its own connections
    name: str = ""  # that `ip` was looked up under
    announced: bool = False  # `public` is the operator's word


def locate(host: str, announce: str | None, peers: Sequence[str]) -> Location:
    """`peers` are the hosts of the entry points. Raises UsageError."""
    host, distant = host.strip("[]"), [peer for peer in peers if not is_loopback(peer)]
    ip = "127.0.0.1" if host == "localhost" else resolve(host, "--host")
    if announce is not None:
        if not is_host(announce := announce.strip("[]")) or is_wildcard(announce):
            raise UsageError(f"--announce {announce!r} should be one address or name, with no port")
        public = announce
    elif is_wildcard(ip):
        public = own_address(ip, distant)
    else:
        public = "" if is_loopback(ip) and distant else ip if is_loopback(host) else host
    exposed = bool(distant) or not is_loopback(ip) or announce is not None
    return Location(
        ip, public, exposed, "" if _as_ip(host) or is_loopback(ip) else host, announce is not None
    )


def relocate(first: Location, last: Location, peers: Sequence[str]) -> Location:
    """Where a node belongs now. It never listens on a network that its operator did not choose."""
    if is_loopback(first.ip):
        return first
    with suppress(UsageError):  # no network, or no name server, for now
        if is_wildcard(first.ip):
            return first if first.announced else first._replace(public=own_address(first.ip, peers))
        if first.name:
            ip = resolve(first.name, "--host")
            return first._replace(ip=ip) if is_own(ip) and not (is_loopback(ip) or is_wildcard(ip)) else last
        if is_own(first.ip):
            return first
        subnet = ipaddress.ip_network((first.ip, 64 if ":" in first.ip else 24), strict=False)
        if ipaddress.ip_address(ip := own_address("::", [first.ip])) in subnet:
            return first._replace(ip=ip, public=first.public if first.announced else ip)
    is_lost = not (first.name or first.announced or is_wildcard(first.ip))
    return last._replace(public="") if is_lost else last


def is_own(ip: str) -> bool:
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.bind(socket.getaddrinfo(ip, 0, family)[0][4])  # with its scope, if it has one
        return True
    return False


def distant_ips(names: Sequence[str]) -> list[str]:
    """In their order, and each name's IPv6 addresses first."""
    ips = []
    for name in names:
        with suppress(OSError, ValueError):
            found = sorted(socket.getaddrinfo(name, None, type=socket.SOCK_STREAM), key=lambda one: -one[0])
            ips += [str(one[4][0]) for one in found if not is_loopback(name)]
    return ips


def require_consent(what: str, allowed: bool) -> None:
    if not allowed:
        raise UsageError(
            f"{what} lets other machines reach this one: give a swarm secret (--secret-file, or "
            "EXPERTS_SECRET; 'experts secret FILE' makes one), or --open to let anyone in"
        )


def is_host(text: str) -> bool:
    return _as_ip(text) is not None or re.fullmatch(r"\w[\w.-]{0,252}", text, re.ASCII) is not None


def is_wildcard(host: str) -> bool:
    return (ip := _as_ip(host)) is not None and ip.is_unspecified


def as_multiaddr(host: str, port: int) -> str:
    return f"/{f'ip{ip.version}' if (ip := _as_ip(host)) else 'dns'}/{host}/tcp/{port}"


def resolve(host: str, flag: str) -> str:
    """Prefers IPv4."""
    if _as_ip(host):
        return host
    try:
        return str(min(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM), key=lambda one: one[0])[4][0])
    except (OSError, ValueError) as error:
        raise UsageError(f"{flag} {host!r} is not an address or a known name ({error})") from None


def own_address(wildcard: str, peers: Sequence[str]) -> str:
    """The one that faces the first peer, or else the default route. No packet is sent."""
    family = socket.AF_INET6 if ":" in wildcard else socket.AF_INET
    for toward in (*peers, "2001:db8::1" if ":" in wildcard else "192.0.2.1"):
        for own_family in dict.fromkeys([family, socket.AF_INET]):
            with suppress(OSError), socket.socket(own_family, socket.SOCK_DGRAM) as probe:
                probe.connect((toward, 9))
                return str(probe.getsockname()[0])
    raise UsageError(f"with --host {wildcard}, this machine cannot tell its own address: add --announce HOST")


def _as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
