"""Runs a separate daemon for a benchmark or a build, which never disturbs one that serves users."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vmpool import Client, DaemonUnavailable
from vmpool.config.writing import as_toml
from vmpool.errors import HostError
from vmpool.host.programs import find_program

VMPOOL = [sys.executable, "-m", "vmpool"]


@dataclass(frozen=True)
class PrivateDaemon:
    """Describes a private daemon that is running, with a client for it."""

    home: Path
    pid: int
    env: dict[str, str]
    url: str
    client: Client


@contextmanager
def private_daemon(home: Path, settings: dict[str, Any]) -> Iterator[PrivateDaemon]:
    """Runs a daemon with these settings and its state in `home`, until the block ends. It saves nothing."""
    file, url = home / "vmpool.toml", f"unix://{home}/vmpool.sock"
    file.write_text(as_toml(settings))
    env = os.environ | {"VMPOOL_HOME": str(home), "VMPOOL_CONFIG": str(file)}
    serve = [*VMPOOL, "serve"]
    with (home / "log").open("wb") as log, running(serve, signal.SIGQUIT, env=env, stderr=log) as process:
        client = None
        while not client:
            if process.poll() is not None:
                logged = (home / "log").read_text()
                raise HostError(logged.rpartition("\nvmpool: ")[2].removeprefix("vmpool: ").strip())
            with suppress(DaemonUnavailable):
                client = Client(url)
            time.sleep(0.02)
        with client:
            yield PrivateDaemon(home, process.pid, env, url, client)


@contextmanager
def running(
    argv: list[str], stop: signal.Signals = signal.SIGTERM, **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a program, which is told to stop when the block ends, and also if this process is killed."""
    tied = [find_program("setpriv"), f"--pdeathsig={stop.name}", *argv]
    with subprocess.Popen(tied, stdin=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.send_signal(stop)
            process.wait()
