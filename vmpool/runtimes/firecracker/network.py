"""Sets up a microVM's network: a namespace that holds its tap and nothing else.

No link leads out of it. The gateway's listeners are opened inside it, and nftables takes the guest's TCP and
DNS to them. So the host's own routes and firewall are never touched, and all of this ends with the machine.
Each tap is alone, so all can have the addresses in the snapshot.
"""

import errno
import socket
import subprocess
from contextlib import ExitStack

from pyroute2 import IPRoute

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
    with IPRoute() as links:
        links.link("add", ifname=TAP_NAME, kind="tuntap", mode="tap", uid=owner_uid)
        index, loopback = socket.if_nametoindex(TAP_NAME), socket.if_nametoindex("lo")
        links.addr("add", index=index, address=TAP_ADDRESS, prefixlen=30)
        links.link("set", index=index, address=_TAP_MAC, state="up")
        links.link("set", index=loopback, state="up")
        # Every destination ends here.
        links.route("add", dst="0.0.0.0/0", oif=loopback, type="local", scope=_HOST_SCOPE)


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
