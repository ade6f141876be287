"""Network namespaces of the tests' own. They have no route to anywhere but each other."""

import ctypes
import os
import subprocess
from contextlib import contextmanager

_libc = ctypes.CDLL(None, use_errno=True)
_NETWORK = 0x4000_0000
_OWN = "/proc/thread-self/ns/net"


def _check(result):
    assert result == 0, os.strerror(ctypes.get_errno())


@contextmanager
def _coming_back():
    with open(_OWN) as home:
        try:
            yield
        finally:
            _check(_libc.setns(home.fileno(), _NETWORK))


class Namespace:
    def __init__(self):
        with _coming_back():
            _check(_libc.unshare(_NETWORK))
            self.fd = os.open(_OWN, os.O_RDONLY)
        self.ip("link set lo up")

    @contextmanager
    def entered(self):
        """The sockets, threads and processes that the block makes stay inside."""
        with _coming_back():
            _check(_libc.setns(self.fd, _NETWORK))
            yield

    def run(self, *argv, **options):
        with self.entered():
            return subprocess.run(argv, check=True, text=True, stdout=subprocess.PIPE, **options).stdout

    def ip(self, *commands):
        self.run("ip", "-batch", "-", input="\n".join(commands))

    def link(self, other, ours, theirs):
        """Joins the two by a cable, with these addresses at its ends."""
        self.ip(f"link add cable type veth peer name cable netns /proc/{os.getpid()}/fd/{other.fd}")
        for side, addresses in ((self, ours), (other, theirs)):
            added = (
                f"address add {a}/64 dev cable nodad" if ":" in a else f"address add {a}/24 dev cable"
                for a in addresses
            )
            side.ip(*added, "link set cable up")

    def close(self):
        os.close(self.fd)
