"""Finds which sandbox and port a request is for: by its Host, or by E2B's two headers."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from vmpool.service.service import Service

AGENT_PORT = 49983
INTERPRETER_PORT = 49999

_HOST = re.compile(r"([0-9]{1,5})-([a-z0-9]{1,57})\.([^:]+)(?::[0-9]+)?")
_PORT = re.compile(r"[0-9]{1,5}")


class Address(NamedTuple):
    """Names a port of a sandbox."""

    sandbox: str
    port: int
    """0 if it is no port."""
    by_host: bool

    @property
    def is_the_guests(self) -> bool:
        """Tells whether the guest serves this port. The daemon itself answers on E2B's two."""
        return self.port not in (AGENT_PORT, INTERPRETER_PORT)


def domain_of(service: Service) -> str:
    """Returns the domain under which sandboxes have their host names."""
    return service.config.now.e2b.domain or f"localhost:{(service.http_address or '').rpartition(':')[2]}"


def address_of(service: Service, headers: Mapping[str, str]) -> Address | None:
    """Returns the port that a request is for, if any.

    The Host comes first, so that one sandbox's page cannot be served under another's name.
    """
    named = _HOST.fullmatch(headers.get("host", "").lower())
    if named and named[3] == domain_of(service).partition(":")[0]:
        return Address(named[2], _port(named[1]), by_host=True)
    if sandbox := headers.get("e2b-sandbox-id"):
        return Address(sandbox[:64], _port(headers.get("e2b-sandbox-port", str(AGENT_PORT))), by_host=False)
    return None


def _port(text: str) -> int:
    return int(text) if _PORT.fullmatch(text) and int(text) <= 65535 else 0
