"""Sets up a microVM's network: a namespace that holds its tap and nothing else.

No link leads out of it. The gateway's listeners are opened inside it, and nftables takes the guest's TCP and
DNS to them. So the host's own routes and firewall are never touched, and all of this ends with the machine.
Each tap is alone, so all can have the addresses in the snapshot.
"""

import errno
import fcntl
import os
import socket
import struct
import subprocess
from contextlib import ExitStack
from functools import cache

from pyroute2 import IPBatch

from guest_agent.layout import GUEST_ADDRESS
from vmpool import deadlines
from vmpool.errors import HostError
from vmpool.host.programs import find_program
from vmpool.text import printable

TAP_NAME = "tap0"
TAP_ADDRESS = "192.168.241.1"
GUEST_MAC = "06:00:c0:a8:f1:02"
# Fixed, because every clone inherits the ARP cache of the machine that was saved.
_TAP_MAC = "06:00:c0:a8:f1:01"
_GATEWAY_PORT, _DNS_PORT = 15001, 53
_HOST_SCOPE = 254
_TUNSETIFF, _TUNSETPERSIST, _TUNSETOWNER, _IFF_TAP = 0x400454CA, 0x400454CB, 0x400454CC, 0x2

KERNEL_ARGUMENT = f"ip={GUEST_ADDRESS}::{TAP_ADDRESS}:255.255.255.252::eth0:off"

# `tproxy` tracks no connections, so a flood fills no table. It does not match when nobody listens.
RULES = f"""
table inet vmpool {{
  chain prerouting {{
    type filter hook prerouting priority mangle; policy drop;
    meta nfproto != ipv4 drop
    iifname != "{TAP_NAME}" drop
    ip saddr != {GUEST_ADDRESS} drop
    meta l4proto tcp tproxy ip to {TAP_ADDRESS}:{_GATEWAY_PORT} meta mark set 1 accept
    accept
  }}
  chain input {{
    type filter hook input priority filter; policy drop;
    meta mark 1 accept
    ip daddr {TAP_ADDRESS} udp dport {_DNS_PORT} accept
    ip daddr {TAP_ADDRESS} icmp type echo-request accept
    meta l4proto tcp reject with tcp reset
    reject with icmpx admin-prohibited
  }}
  chain forward {{
    type filter hook forward priority filter; policy drop;
  }}
}}
"""


def create_tap(owner_uid: int) -> None:
    """Makes the tap and its route, in the calling thread's network namespace."""
    with open("/dev/net/tun", "r+b", buffering=0) as tun:
        fcntl.ioctl(tun, _TUNSETIFF, struct.pack("16sH22x", TAP_NAME.encode(), _IFF_TAP))
        fcntl.ioctl(tun, _TUNSETOWNER, owner_uid)
        fcntl.ioctl(tun, _TUNSETPERSIST, 1)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        for request in _netlink_requests(socket.if_nametoindex(TAP_NAME), socket.if_nametoindex("lo")):
            kernel.send(request)
            # The acknowledgement has a header, and then a negated errno.
            if error := -struct.unpack_from("16xi", kernel.recv(4096))[0]:
                raise OSError(error, os.strerror(error))


@cache
def _netlink_requests(tap: int, loopback: int) -> list[bytes]:
    """Encodes the requests that configure a tap. That is slow, and they are the same for each clone."""
    return [
        _encode("addr", "add", index=tap, address=TAP_ADDRESS, prefixlen=30),
        _encode("link", "set", index=tap, address=_TAP_MAC, state="up"),
        _encode("link", "set", index=loopback, state="up"),
        # Every destination ends here.
        _encode("route", "add", dst="0.0.0.0/0", oif=loopback, type="local", scope=_HOST_SCOPE),
    ]


def _encode(kind: str, command: str, **fields: object) -> bytes:
    with IPBatch() as batch:
        getattr(batch, kind)(command, **fields)
        return bytes(batch.batch)


def load_rules() -> None:
    """Loads `RULES` into the calling thread's network namespace."""
    argv = [find_program("nft"), "--file", "-"]
    try:
        done = subprocess.run(
            argv, input=RULES.encode(), capture_output=True, timeout=deadlines.RUNTIME_CALL_S
        )
    except subprocess.TimeoutExpired:
        raise OSError(errno.ETIMEDOUT, "nft did not finish") from None
    if done.returncode:
        problem = printable(done.stderr.strip().partition(b"\n")[0], 200)
        raise HostError(
            f"nftables refused a microVM's rules ({problem}). "
            "The host's kernel needs nf_tables, nft_tproxy and nft_reject_inet."
        )


def open_listeners() -> dict[str, int]:
    """Opens the gateway's TCP and DNS sockets in the calling thread's network namespace."""
    with ExitStack() as opened:
        connections = opened.enter_context(socket.socket())
        connections.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        connections.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
        connections.bind((TAP_ADDRESS, _GATEWAY_PORT))
        connections.listen(256)
        dns = opened.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        dns.bind((TAP_ADDRESS, _DNS_PORT))
        return {"connections": connections.detach(), "dns": dns.detach()}
