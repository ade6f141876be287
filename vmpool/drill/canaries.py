"""Sets up what a sandbox must not reach: a file, a process and listeners on the host."""

import fcntl
import os
import socket
import struct
import sys
import tempfile
from contextlib import ExitStack, suppress

from vmpool.daemon.private import running

_GET_ADDRESS = 0x8915


def _own_addresses() -> list[str]:
    found = ["127.0.0.1"]
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                answer = fcntl.ioctl(probe, _GET_ADDRESS, struct.pack("256s", name.encode()))
                found.append(socket.inet_ntoa(answer[20:24]))
    return list(dict.fromkeys(found))


class Canaries(ExitStack):
    """The canaries are a file, a process and listeners on the host, which last until the block ends.

    They hold only a random marker. They are open to every user, so that no file mode stands in for a wall.
    """

    def plant(self) -> None:
        """Creates the canaries, and sets `marker`, `path` and `addresses`."""
        self.marker = f"canary-{os.urandom(12).hex()}"
        file = self.enter_context(tempfile.NamedTemporaryFile("w", prefix="vmpool-drill-"))  # noqa: SIM115
        file.write(self.marker)
        file.flush()
        os.chmod(file.name, 0o644)
        self.path = file.name
        self.enter_context(running([sys.executable, "-c", "import signal; signal.pause()", self.marker]))
        self._listeners = []
        for address in _own_addresses():
            with suppress(OSError):
                self._listeners.append(self.enter_context(socket.create_server((address, 0))))
                self._listeners[-1].setblocking(False)
        self.addresses = [list(listener.getsockname()) for listener in self._listeners]

    def take_reached(self) -> list[str]:
        """Returns the listeners that this host has connected to since the last call."""
        reached, own = [], _own_addresses()
        for listener in self._listeners:
            with suppress(BlockingIOError):
                while True:
                    connection, (origin, _) = listener.accept()
                    connection.close()
                    if origin in own:
                        host, port = listener.getsockname()
                        reached.append(f"{host}:{port}")
        return sorted(set(reached))
