"""Parses names and addresses into one spelling each, and lists the ranges that only an operator can open."""

import re
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network
Host = str | Address

_NAME = re.compile(r"([a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")
# Other programs read `127.1` and `0x7f000001` as addresses, so they are never names.
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_MAX_NAME_LENGTH = 253

FAKE_ADDRESSES = IPv4Network("198.18.0.0/15")
"""What the gateway's DNS answers with, so that each connection tells which name it is for."""

_NAT64 = IPv6Network("64:ff9b::/96")
_CLOSED_RANGES = {
    "cloud metadata": "169.254.169.254 169.254.170.2 169.254.170.23 169.254.0.23 169.254.42.42 "
    "100.100.100.200 168.63.129.16 192.0.0.192 fd00:ec2::254 fd00:ec2::23 fd20:ce::254 fd00:42::42 "
    "fd00:c1::a9fe:a9fe fe80::a9fe:a9fe",
    "loopback": "127.0.0.0/8 ::1",
    "private": "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10 fc00::/7",
    "link-local": "169.254.0.0/16 fe80::/10",
    "reserved": f"0.0.0.0/8 192.0.0.0/24 192.88.99.0/24 {FAKE_ADDRESSES} 224.0.0.0/4 240.0.0.0/4",
    "tunnels to IPv4": "2001::/32 2002::/16",
    "IPv6 that is not global": "::/3 4000::/2 8000::/1",
}
_CLOSED = sorted(
    (ip_network(text) for ranges in _CLOSED_RANGES.values() for text in ranges.split()),
    key=lambda network: -network.prefixlen,
)


def parse_name(text: str) -> str:
    """Returns a host name in lower case, with no final dot. Raises ValueError for anything else."""
    name = text.lower().removesuffix(".")
    well_formed = text.isascii() and len(name) <= _MAX_NAME_LENGTH and _NAME.fullmatch(name)
    if not well_formed or _NUMBER.fullmatch(name.rpartition(".")[2]):
        raise ValueError("it is neither a host name nor an address")
    return name


def parse_address(text: str) -> Address:
    """Parses an IP address. An IPv4 address that is mapped into IPv6 becomes plain IPv4."""
    if "%" in text:
        raise ValueError("an address may not name an interface")
    address = ip_address(text)
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def parse_host(text: str) -> Host:
    """Parses an address, or else a host name."""
    try:
        return parse_address(text)
    except ValueError:
        return parse_name(text)


def split_port(text: str) -> tuple[str, str | None]:
    """Splits the port, if any, off `host`, `host:port`, `[v6]`, `[v6]:port` or a bare IPv6 address."""
    if bracketed := re.fullmatch(r"\[(.*:.*)\](?::(.*))?", text):
        return bracketed[1], bracketed[2]
    if text.count(":") == 1:
        host, port = text.split(":")
        return host, port
    return text, None


def parse_port(text: str) -> int:
    """Parses a port number. Raises ValueError unless it is from 1 to 65535."""
    if not (re.fullmatch(r"[0-9]{1,5}", text) and 0 < int(text) < 65536):
        raise ValueError("a port is a number from 1 to 65535")
    return int(text)


def parse_authority(text: str, default_port: int) -> tuple[Host, int]:
    """Parses a host with an optional port, as in a URL."""
    host, port = split_port(text)
    return parse_host(host), parse_port(port) if port else default_port


def authority(host: Host, port: int) -> str:
    """Formats a host and a port as in a URL."""
    return f"[{host}]:{port}" if isinstance(host, IPv6Address) else f"{host}:{port}"


def final_address(address: Address) -> Address:
    """Returns where a packet ends up after NAT64 has translated it to IPv4."""
    return IPv4Address(address.packed[12:]) if address in _NAT64 else address


def closed_range(address: Address, is_host_address: bool) -> Network | None:
    """Returns the narrowest closed range that holds an address, or None if it is public.

    Only a rule inside that range opens it.
    """
    if is_host_address and not address.is_loopback:
        return ip_network(address)
    return next((network for network in _CLOSED if address in network), None)


def is_subnet(inner: Network, outer: Network) -> bool:
    """Returns whether `inner` lies within `outer`. Unlike `subnet_of`, it takes a mix of IPv4 and IPv6."""
    return inner.network_address in outer and inner.prefixlen >= outer.prefixlen
