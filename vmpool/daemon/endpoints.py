"""The daemon's claims on the host: its state directory and its listening sockets."""

import fcntl
import grp
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vmpool import paths
from vmpool.client.locate import connect
from vmpool.config import ServerConfig
from vmpool.errors import DaemonUnavailable, HostError, host_error


class StateInUse(HostError):
    pass


@contextmanager
def locked_state() -> Iterator[Path]:
    """The kernel holds the lock on the directory itself, so a crash leaves nothing stale."""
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
                f"Another vmpool is using {state_dir}. Stop it with `vmpool stop`, "
                "or give this one its own directory with VMPOOL_HOME."
            ) from None
        yield state_dir.resolve()
    finally:
        os.close(fd)


@contextmanager
def unix_listener(server: ServerConfig) -> Iterator[socket.socket]:
    """Gives a bound socket. Callers are refused until it listens, which is when the daemon is ready."""
    path, pointer = Path(server.socket), Path(paths.state_socket())
    with suppress(DaemonUnavailable), connect(server.socket):
        raise HostError(f"Another daemon answers at {path}. Stop it, or set server.socket to another path.")
    if path.exists() and not path.is_socket():
        raise HostError(f"{path} exists and is not a socket. Move it, or set server.socket to another path.")
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                for stale in (path, pointer):
                    stale.unlink(missing_ok=True)
                with paths.socket_address(server.socket) as address:
                    listener.bind(address)
                path.chmod(0o660 if server.socket_group else 0o600)
                if server.socket_group:
                    os.chown(path, -1, grp.getgrnam(server.socket_group).gr_gid)
                if not pointer.exists():
                    pointer.symlink_to(path)
            except OSError as error:
                raise host_error(error, f"listen on {path}") from None
            yield listener
        finally:
            for own in (path, pointer):
                with suppress(OSError):
                    own.unlink()
