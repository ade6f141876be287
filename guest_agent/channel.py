"""Connects the agent to the host, by a pair of FIFOs or by vsock."""

import os
import socket
from collections.abc import Callable

from guest_agent import protocol
from guest_agent.loop import loop
from guest_agent.writer import Writer

# Linux spreads a larger vsock packet over several buffers, which Firecracker before 1.14 garbles.
_VSOCK_WRITE_BYTES = 31 << 10


class Channel:
    """Holds the descriptors of one connection, with its frame reader and its writer."""

    def __init__(self, read_fd: int, write_fd: int) -> None:
        self._read_fd = read_fd
        self._write_fd = write_fd
        self.reader = protocol.FrameReader()
        self.writer = self._new_writer()
        os.set_blocking(read_fd, False)
        os.set_blocking(write_fd, False)

    def read(self) -> bytes | None:
        """Returns the bytes that have arrived, or None if the host has left."""
        try:
            return os.read(self._read_fd, 4 * protocol.CHUNK_BYTES) or None
        except BlockingIOError:
            return b""
        except OSError:
            return None

    def renew_writer(self) -> None:
        """Drops what is still unwritten, and starts a new writer."""
        self.writer.stop()
        self.writer = self._new_writer()

    def release_fds(self) -> None:
        """Closes the descriptors, and keeps what is half read or half written for `replace_fds`."""
        self.writer.hold()
        loop.remove_reader(self._read_fd)
        os.close(self._read_fd)
        os.close(self._write_fd)

    def replace_fds(self, read_fd: int, write_fd: int) -> None:
        """Goes on with new descriptors after `release_fds`."""
        self._read_fd, self._write_fd = read_fd, write_fd
        self.writer.move_to(write_fd)

    def close(self) -> None:
        """Closes the descriptors, and drops what is unwritten."""
        self.writer.stop()
        loop.remove_reader(self._read_fd)
        for fd in {self._read_fd, self._write_fd}:
            os.close(fd)

    def _new_writer(self) -> Writer:
        return Writer(loop, self._write_fd, _VSOCK_WRITE_BYTES if self._read_fd == self._write_fd else None)


def listen_on_vsock(port: int, take_over: Callable[[int, int], None]) -> None:
    """Listens on a port, and passes each connection from the host to `take_over`."""
    listener = socket.socket(socket.AF_VSOCK)
    listener.bind((socket.VMADDR_CID_ANY, port))
    listener.listen(16)
    listener.setblocking(False)

    def accept() -> None:
        connection, (peer, _) = listener.accept()
        with connection:
            if peer == socket.VMADDR_CID_HOST:
                fd = connection.detach()
                take_over(fd, fd)

    loop.add_reader(listener.fileno(), accept)
