"""Who may call a gateway. No torch here, so that a mistaken flag fails at once."""

import hmac
import ipaddress
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from experts.errors import UsageError
from experts.gateway.problems import Invalid

# A container's names for its host. Nobody can own a name under .internal.
_CONTAINER_HOSTS = ("host.docker.internal", "host.containers.internal")


def read_origins(flags: Sequence[str]) -> list[str]:
    """As browsers write them. Raises UsageError."""
    origins = [flag.lower().removesuffix("/") for flag in flags]
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[\w.:\[\]-]+", origin, re.ASCII):
            raise UsageError(
                f"--cors-origin {origin!r} should be like https://chat.example.org, with no path"
            )
    return [re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin) for origin in origins]


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    origins: Sequence[str] = ()
    any_host: bool = False  # the operator has opened it to other machines, which know it by any name

    def check(self, path: str, headers: Mapping[str, str]) -> None:
        """Raises Invalid."""
        # A browser names the page in every POST, even a form's, for which it asks no permission.
        if (origin := headers.get("origin")) is not None and not {origin, "*"} & set(self.origins):
            raise Invalid(
                f"pages of {origin!r:.100} may not call this gateway: see --cors-origin", status=403
            )
        if path == "/health":
            return
        if self.api_key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            right = hmac.compare_digest(given.strip().encode("latin-1"), self.api_key.encode())
            if not (scheme.lower() == "bearer" and right):
                raise Invalid(
                    "the API key is missing or wrong: send it as 'Authorization: Bearer KEY'", status=401
                )
        elif not self.any_host and _may_be_rebound(host := headers.get("host", "localhost")):
            raise Invalid(
                f"the gateway is not known as {host!r:.100}: call it as localhost, or start it with "
                "--api-key or --open",
                status=403,
            )


def _may_be_rebound(host: str) -> bool:
    """Whoever owns a name can point it at loopback, and their page then counts as the gateway's own."""
    name = re.sub(r":\d*$", "", host).strip("[]").removesuffix(".").lower()
    with suppress(ValueError):
        ipaddress.ip_address(name)
        return False
    return name.rpartition(".")[2] != "localhost" and name not in _CONTAINER_HOSTS
