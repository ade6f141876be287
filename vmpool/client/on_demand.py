"""Starts a local daemon for a client that found none, and reports why if it does not come up."""

import fcntl
import os
import re
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

from vmpool import paths
from vmpool.errors import DaemonUnavailable, HostError, host_error
from vmpool.text import printable

_IDLE_EXIT_S = 900
_READ_LOG_BYTES = 64 << 10
_SHOWN_LOG_LINES = 12
# The last line of a traceback, also inside an exception group, or the first of Python's crash report.
_CAUSE = re.compile(r"^[ |]*((?:Fatal Python error|[\w.]*(?:Error|Exception))\b.*)", re.MULTILINE)


def start_daemon(connect: Callable[[], tuple[str, socket.socket]]) -> tuple[str, socket.socket]:
    """Gives what `connect` gives once a daemon answers. Clients that come at once start only one."""
    log_path = os.path.join(paths.state_dir(), "daemon.log")
    try:
        os.makedirs(paths.state_dir(), exist_ok=True)
        lock = os.open(log_path, os.O_RDONLY | os.O_CREAT, 0o600)
    except OSError as error:
        raise host_error(error, "start a daemon") from None
    with open(lock, "rb"), open(log_path, "ab") as log:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with suppress(DaemonUnavailable):
            return connect()
        log_start = os.path.getsize(log_path)
        # The shell exits at once, so the daemon is no child of the caller's. Its stdout closes when it
        # is ready, and holds the reason if it is not. -P keeps files of the working directory out.
        serve = [sys.executable, "-Pm", "vmpool", "serve", "--on-demand", str(_IDLE_EXIT_S)]
        problem = subprocess.run(
            ["/bin/sh", "-c", '"$@" &', "sh", *serve],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        ).stdout
        with suppress(DaemonUnavailable):
            return connect()
        raise HostError(problem.decode(errors="replace") or _describe_crash(log_path, log_start))


def _describe_crash(log_path: str, log_start: int) -> str:
    """Words the end of a daemon that gave no reason, from what it has logged since `log_start`."""
    with open(log_path, "rb") as log:
        log.seek(max(log_start, os.path.getsize(log_path) - _READ_LOG_BYTES))
        text = log.read(_READ_LOG_BYTES).decode(errors="replace").strip()
    if not text:
        return (
            f"The daemon ended while it started, and wrote nothing to {log_path}. "
            "Run `vmpool serve` to see its exit status."
        )
    causes = _CAUSE.findall(text)
    cause = f" with {printable(causes[-1], 500).rstrip('.')}" if causes else ""
    lines = "".join(f"\n  {printable(line, 200)}" for line in text.splitlines()[-_SHOWN_LOG_LINES:])
    return f"The daemon failed to start{cause}. See {log_path}, which ends with:{lines}"
