"""Finds the daemon's socket, and starts a local daemon where that is allowed."""

import os
import socket
import sys
import time
from contextlib import suppress

from vmpool import paths
from vmpool.errors import BadRequest, DaemonUnavailable, NotAllowed
from vmpool.rpc.wire import SOCKET_BUFFER_BYTES
from vmpool.text import printable


def _no_local_daemon() -> DaemonUnavailable:
    return DaemonUnavailable(
        "No daemon can run on this machine, since the daemon needs Linux. "
        "Set VMPOOL_URL to a remote one's https://HOST:PORT, and VMPOOL_TOKEN to a token for it."
    )


def connect(path: str) -> socket.socket:
    """Connects to the Unix socket at `path`."""
    if sys.platform == "win32":
        raise _no_local_daemon()
    stream = socket.socket(socket.AF_UNIX)
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER_BYTES)
    try:
        with paths.socket_address(path) as address:
            stream.connect(address)
    except PermissionError:
        stream.close()
        raise NotAllowed(
            f"This user may not open {path}. Use sudo, or join the group that the daemon's "
            "configuration names as server.socket_group, and log in again."
        ) from None
    except OSError:
        stream.close()
        raise DaemonUnavailable(f"No daemon answers at {path}. Start one with `vmpool serve`.") from None
    return stream


def is_remote(url: str | None) -> bool:
    """Says whether a URL names a daemon's listener. It raises `BadRequest` if the URL is unusable."""
    if url is None or url.startswith("unix:///"):
        return False
    from urllib.parse import urlsplit

    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username:
            return True
    raise BadRequest(
        f"Cannot use the URL {printable(url.rpartition('@')[2], 200)}. "
        "Write unix:///path/to/vmpool.sock or https://HOST:PORT, and give the token apart from it."
    )


def locate(url: str | None, may_start: bool, patience_s: float) -> tuple[str, socket.socket]:
    """Gives a local daemon's socket path, and a first connection. Only this ever starts a daemon."""
    if url:
        path = url.removeprefix("unix://")
        return path, connect(path)
    if sys.platform != "linux":
        raise _no_local_daemon()
    if os.path.exists(paths.SERVICE_UNIT) and not os.environ.get("VMPOOL_HOME"):
        return _wait_for_service(patience_s)
    try:
        return _first_answer()
    except DaemonUnavailable:
        if not may_start:
            raise
    from vmpool.client.on_demand import start_daemon

    return start_daemon(_first_answer)


def _wait_for_service(patience_s: float) -> tuple[str, socket.socket]:
    """Connects to the systemd service. A socket that does not answer means that it is restarting."""
    give_up = time.monotonic() + patience_s
    while True:
        with suppress(DaemonUnavailable):
            return _first_answer()
        if not os.path.exists(paths.SYSTEM_SOCKET) or time.monotonic() > give_up:
            raise DaemonUnavailable(
                "The vmpool service is not running. Start it with `systemctl start vmpool`."
            )
        time.sleep(0.1)


def _first_answer() -> tuple[str, socket.socket]:
    candidates = [] if os.environ.get("VMPOOL_HOME") else [paths.SYSTEM_SOCKET]
    problems: list[NotAllowed | DaemonUnavailable] = []
    for path in dict.fromkeys([*candidates, paths.default_socket(), paths.state_socket()]):
        try:
            return path, connect(path)
        except (NotAllowed, DaemonUnavailable) as problem:
            problems.append(problem)
    raise next((problem for problem in problems if isinstance(problem, NotAllowed)), problems[0])
