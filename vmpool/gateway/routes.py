"""Asks the kernel whether an address is the host's own, at the moment that it matters."""

import socket
import struct

from vmpool.policy.hosts import Address

_GET_ROUTE, _ROUTE, _REQUEST, _DESTINATION = 26, 24, 1, 1
_LOCAL, _BROADCAST, _ANYCAST = 2, 3, 4
_HEADER = struct.Struct("IHHII")
_ROUTE_HEADER = struct.Struct("BB5xB4x")


def is_host_address(address: Address) -> bool:
    """Returns whether the kernel routes an address to this host.

    It sends no packet. pyroute2 would need a thread, and a hundred times as long.
    """
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    attribute = struct.pack("HH", 4 + len(address.packed), _DESTINATION) + address.packed
    body = _ROUTE_HEADER.pack(family, address.max_prefixlen, 0) + attribute
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK) as kernel:
        kernel.send(_HEADER.pack(_HEADER.size + len(body), _GET_ROUTE, _REQUEST, 0, 0) + body)
        reply = kernel.recv(4096)
    # An error means that there is no route, so the address is nobody's here.
    if _HEADER.unpack_from(reply)[1] != _ROUTE:
        return False
    return _ROUTE_HEADER.unpack_from(reply, _HEADER.size)[2] in (_LOCAL, _BROADCAST, _ANYCAST)
