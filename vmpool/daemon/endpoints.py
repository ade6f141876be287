"""Takes what the daemon holds alone on the host: its state directory and its Unix socket."""

import fcntl
import grp
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from vmpool import paths
from vmpool.client.locate import connect
from vmpool.config import ServerConfig
from vmpool.errors import DaemonUnavailable, HostError, host_error


class StateInUse(HostError):
    """Says that another vmpool has locked the state directory."""


@contextmanager
def locked_state() -> Iterator[Path]:
    """Locks the state directory, and yields its path.

    The kernel holds the lock on the directory itself, so a crash leaves nothing stale.
    """
    state_dir = Path(paths.state_dir())
    try:
        state_dir.mkdir(parents=True, exist_ok=True)
        fd = os.open(state_dir, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise host_error(error, "use the state directory") from None
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StateInUse(
                f"Another vmpool is using {state_dir}. {_how_to_stop(fd)}, "
                "or give this one its own directory with VMPOOL_HOME."
            ) from None
        yield state_dir.resolve()
    finally:
        os.close(fd)


def _how_to_stop(locked_fd: int) -> str:
    """Words how to free a lock. `vmpool stop` cannot reach a daemon whose socket was deleted."""
    if not os.path.exists(paths.state_socket()):
        with suppress(OSError):
            inode = f":{os.fstat(locked_fd).st_ino}"
            for *_, pid, file, _, _ in map(str.split, Path("/proc/locks").read_text().splitlines()):
                if file.endswith(inode) and b"\0serve\0" in Path(f"/proc/{pid}/cmdline").read_bytes():
                    return f"It has no socket, so end it with `kill -USR2 {pid}`, which keeps its sandboxes"
    return "Stop it with `vmpool stop`"


class UnixListener:
    """Binds the daemon's socket. Callers are refused until it listens, which is when the daemon is ready.

    While its file exists, clients take it that a daemon is on its way, and wait.
    """

    def __init__(self, server: ServerConfig) -> None:
        path = self._path = Path(server.socket)
        self._pointer = Path(paths.state_socket())
        with suppress(DaemonUnavailable), connect(server.socket):
            raise HostError(
                f"Another daemon answers at {path}. Stop it, or set server.socket to another path."
            )
        if path.exists() and not path.is_socket():
            raise HostError(
                f"{path} exists and is not a socket. Move it, or set server.socket to another path."
            )
        self.stays = path.exists()
        self.socket = socket.socket(socket.AF_UNIX)
        try:
            self._bind(server.socket_group)
        except OSError as error:
            self.socket.close()
            raise host_error(error, f"listen on {path}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()
        if self.stays:
            return
        for own in (self._path, self._pointer):
            with suppress(OSError):
                own.unlink()

    def _bind(self, group: str | None) -> None:
        """Binds the socket, and links to it from the state directory.

        Each name is replaced in one step, so that it is never missing.
        """
        self._path.parent.mkdir(parents=True, exist_ok=True)
        fresh = self._path.with_name(f".{self._path.name}.new")
        fresh.unlink(missing_ok=True)
        with paths.socket_address(str(fresh)) as address:
            self.socket.bind(address)
        fresh.chmod(0o660 if group else 0o600)
        if group:
            os.chown(fresh, -1, grp.getgrnam(group).gr_gid)
        if (
            self._pointer.parent.resolve() / self._pointer.name
            != self._path.parent.resolve() / self._path.name
        ):
            link = self._pointer.with_name(".pointer.new")
            link.unlink(missing_ok=True)
            link.symlink_to(self._path)
            link.rename(self._pointer)
        fresh.rename(self._path)
