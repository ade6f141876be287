"""A way to the host: a pair of FIFOs, or a vsock connection."""

import os
import socket
from collections.abc import Callable

from guest_agent import protocol
from guest_agent.loop import loop
from guest_agent.writer import Writer

# Linux spreads a larger vsock packet over several buffers, which Firecracker before 1.14 garbles.
_VSOCK_WRITE_BYTES = 31 << 10


class Channel:
    def __init__(self, read_fd: int, write_fd: int) -> None:
        self._read_fd = read_fd
        self._write_fd = write_fd
        self.reader = protocol.FrameReader()
        self.writer = self._new_writer()
        os.set_blocking(read_fd, False)
        os.set_blocking(write_fd, False)

    def read(self) -> bytes | None:
        """None means that the host has left."""
        try:
            return os.read(self._read_fd, 4 * protocol.CHUNK_BYTES) or None
        except BlockingIOError:
            return b""
        except OSError:
            return None

    def renew_writer(self) -> None:
        self.writer.stop()
        self.writer = self._new_writer()

    def release_fds(self) -> None:
        """Closes the descriptors, and keeps what is half read or half written for `replace_fds`."""
        self.writer.hold()
        loop.remove_reader(self._read_fd)
        os.close(self._read_fd)
        os.close(self._write_fd)

    def replace_fds(self, read_fd: int, write_fd: int) -> None:
        self._read_fd, self._write_fd = read_fd, write_fd
        self.writer.move_to(write_fd)

    def close(self) -> None:
        self.writer.stop()
        loop.remove_reader(self._read_fd)
        for fd in {self._read_fd, self._write_fd}:
            os.close(fd)

    def _new_writer(self) -> Writer:
        return Writer(loop, self._write_fd, _VSOCK_WRITE_BYTES if self._read_fd == self._write_fd else None)


def listen_on_vsock(port: int, take_over: Callable[[int, int], None]) -> None:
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
