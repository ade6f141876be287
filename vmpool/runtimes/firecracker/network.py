"""A microVM's tap device. Each is alone in its namespace, so all can have the addresses in the snapshot."""

import socket

from pyroute2 import IPRoute

TAP_NAME = "tap0"
TAP_ADDRESS = "192.168.241.1"
GUEST_ADDRESS = "192.168.241.2"
GUEST_MAC = "06:00:c0:a8:f1:02"
# Fixed, because every clone inherits the ARP cache of the machine that was saved.
_TAP_MAC = "06:00:c0:a8:f1:01"

# No gateway: with nowhere to go, a connection should fail at once and not hang.
KERNEL_ARGUMENT = f"ip={GUEST_ADDRESS}:::255.255.255.252::eth0:off"


def create_tap(owner_uid: int) -> None:
    """Acts on the calling thread's network namespace."""
    with IPRoute() as links:
        links.link("add", ifname=TAP_NAME, kind="tuntap", mode="tap", uid=owner_uid)
        index = socket.if_nametoindex(TAP_NAME)
        links.addr("add", index=index, address=TAP_ADDRESS, prefixlen=30)
        links.link("set", index=index, address=_TAP_MAC, state="up")
