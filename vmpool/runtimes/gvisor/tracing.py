"""Sets up the trace session by which a sandbox's kernel tells the monitor what its programs do."""

import asyncio
import json
import os
import platform
import socket
import struct
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from guest_agent.system_calls import OPENS, STARTS, WATCHED
from vmpool.runtimes.machine import Machine

_VERSION_1 = b"\x08\x01"


def _points() -> list[dict[str, Any]]:
    """Lists the trace points.

    gVisor drops a point without counting it if any of its strings is not UTF-8, and a program chooses its own
    name, directory and arguments. So a point has no string where it can do without, and each one that has
    comes after a bare point for the same call, by which the monitor misses it.

    `sentry/execve` would send each program's whole environment, so the system call is traced instead.
    """
    points: list[dict[str, Any]] = []
    for number, name in WATCHED[platform.machine()].items():
        if name == "openat2":
            # gVisor lacks this call. Should it gain it, each use counts as hidden.
            points.append({"name": f"syscall/sysno/{number}/exit"})
        elif name in (*OPENS, *STARTS, "connect"):
            context = ["group_id", "process_name", *(["cwd"] if name != "connect" else [])]
            optional = ["fd_path"] if name in ("openat", "execveat") else []
            points.append({"name": f"syscall/sysno/{number}/exit"})
            points.append(
                {"name": f"syscall/{name}/exit", "context_fields": context, "optional_fields": optional}
            )
        else:
            points.append({"name": f"syscall/sysno/{number}/enter", "context_fields": ["group_id"]})
    return points


_POINTS = _points()


@asynccontextmanager
async def session(machine: Machine, at_creation: bool) -> AsyncIterator[Path]:
    """Gives the file for a runsc command in the block. Its connection becomes the machine's `events`."""
    # An abstract name, since a path may be too long. Each sandbox's connection is its identity.
    name = f"vmpool-events-{os.urandom(16).hex()}"
    # A guest that outruns the monitor waits a little before an event is dropped.
    sink = {"endpoint": f"@{name}", "retries": 5, "backoff": "200us", "backoff_max": "4ms"}
    sinks = [{"name": "remote", "config": sink}]
    # An older runsc has no point for a call that is newer than all it has.
    settings = {"name": "Default", "points": _POINTS, "ignore_missing": True, "sinks": sinks}
    path = machine.directory / "trace.json"
    path.write_text(json.dumps({"trace_session": settings} if at_creation else settings))
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK) as listener:
        listener.bind(f"\0{name}")
        listener.listen()
        greeting = asyncio.create_task(_greet(listener, machine))
        try:
            yield path
        finally:
            greeting.cancel()
            await asyncio.wait([greeting])
    if not machine.events:
        raise machine.failure("runsc did not connect its trace points")


async def _greet(listener: socket.socket, machine: Machine) -> None:
    """Accepts runsc's connection, and answers its handshake.

    Only runsc speaks here, before any event. So the daemon can answer, and a start needs no monitor.
    """
    loop = asyncio.get_running_loop()
    while not machine.events:
        stream, _ = await loop.sock_accept(listener)
        with stream:
            credentials = stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            if struct.unpack("iII", credentials)[1] == os.geteuid() and await loop.sock_recv(stream, 64):
                machine.events = stream.dup()
                stream.send(_VERSION_1)
