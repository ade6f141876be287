"""Opens listening sockets."""

import socket

from vmpool.config import split_address
from vmpool.errors import HostError


def tcp_listener(address: str, key: str) -> socket.socket:
    """Listens on an address. A failure names `key`, the setting to correct."""
    host, port = split_address(address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        reason = (error.strerror or "").partition(" (while")[0]
        raise HostError(f"Cannot listen on {address}: {reason}. Set {key} to another address.") from None
