"""A client's connections. Each call takes an idle one or opens another, so calls may overlap."""

import os
import socket
from typing import Any

from vmpool.client import wire
from vmpool.client.call import Call
from vmpool.client.locate import connect, locate
from vmpool.errors import DaemonUnavailable

SILENCE_S = 6 * wire.ALIVE_EVERY_S
_MAX_IDLE = 16


def went_away() -> DaemonUnavailable:
    return DaemonUnavailable("The daemon went away during the call, which may or may not have run.")


class Connections:
    def __init__(self, url: str | None, token: str | None, may_start: bool, timeout_s: float) -> None:
        self.token = token or os.environ.get("VMPOOL_TOKEN") or None
        self._url = url
        self._may_start = may_start
        self._timeout_s = timeout_s
        self._path: str | None = None
        self._idle: list[socket.socket] = []
        self._held: list[socket.socket] = []

    @property
    def located(self) -> bool:
        return self._path is not None

    def locate(self) -> None:
        """Blocks while a daemon starts. Only this ever starts one; a later reconnect does not."""
        self._path, first = locate(self._url, self._may_start)
        first.settimeout(self._timeout_s)
        self._idle.append(first)

    def take(self) -> socket.socket:
        assert self._path
        while True:
            try:
                stream = self._idle.pop()
            except IndexError:
                break
            # An idle connection has nothing to read, unless its daemon has gone.
            if not _is_readable(stream):
                return stream
            stream.close()
        stream = connect(self._path)
        stream.settimeout(self._timeout_s)
        return stream

    def give_back(self, stream: socket.socket, call: Call[Any], reply: list[Any]) -> None:
        failed = reply[0] == wire.ERROR
        if call.parameters.get("tied") and not failed:
            self._held.append(stream)
        elif (failed and call.upload is not None) or len(self._idle) >= _MAX_IDLE:
            stream.close()
        else:
            self._idle.append(stream)

    def close(self) -> None:
        for streams in (self._idle, self._held):
            while streams:
                streams.pop().close()


def _is_readable(stream: socket.socket) -> bool:
    try:
        os.read(stream.fileno(), 1)
    except BlockingIOError:
        return False
    except OSError:
        pass
    return True
