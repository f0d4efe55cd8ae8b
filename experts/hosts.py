"""Host names and listening sockets. No torch here, so that a mistaken flag fails at once."""

import ipaddress
import socket

from experts.errors import ExpertsError


def is_loopback(host: str) -> bool:
    """Names other than localhost are never resolved."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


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
