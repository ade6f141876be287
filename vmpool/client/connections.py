"""A client's connections. Each call takes an idle one or opens another, so calls may overlap."""

import os
import socket
import sys
from contextlib import suppress
from typing import Any, Generic, Protocol, TypeVar
from weakref import WeakSet

from vmpool import deadlines
from vmpool.client.call import Call
from vmpool.client.locate import is_remote
from vmpool.errors import BadRequest, CallLost, call_lost
from vmpool.rpc import wire

SILENCE_S = 6 * wire.ALIVE_EVERY_S
_MAX_IDLE = 16


def fell_silent() -> CallLost:
    """Builds the error for a daemon that has stopped sending even its heartbeats."""
    return call_lost(f"The daemon said nothing for {SILENCE_S} s")


class Stream(Protocol):
    """A stream is one connection to the daemon, which carries one call at a time."""

    def is_stale(self) -> bool:
        """Says whether an idle connection's daemon has gone."""

    def close(self) -> None:
        """Closes the connection, which also cancels its call."""

    def disown(self) -> None:
        """Lets go of a connection in a child process, and leaves it as it is for the parent."""


class UnixStream:
    """Connects to a local daemon through its Unix socket."""

    def __init__(self, connected: socket.socket, timeout_s: float) -> None:
        self.socket = connected
        connected.settimeout(timeout_s)

    def is_stale(self) -> bool:
        try:
            os.read(self.socket.fileno(), 1)
        except BlockingIOError:
            return False
        except OSError:
            pass
        return True

    def close(self) -> None:
        self.socket.close()

    def disown(self) -> None:
        self.socket.close()


S = TypeVar("S", bound=Stream)


class Connections(Generic[S]):
    """Holds a client's settings and its pool of idle connections."""

    def __init__(
        self,
        url: str | None,
        token: str | None,
        reconnect_s: float | None,
        ca_file: str | os.PathLike[str] | None,
    ) -> None:
        if not (reconnect_s is None or (isinstance(reconnect_s, int | float) and reconnect_s >= 0)):
            raise BadRequest("Bad reconnect_s: it must be a number of seconds, or 0 for no reconnect.")
        self.url = url or os.environ.get("VMPOOL_URL") or None
        self.token = (token or os.environ.get("VMPOOL_TOKEN") or "").strip() or None
        self.ca_file = os.fspath(ca_file or os.environ.get("VMPOOL_CA_FILE") or "") or None
        self.reconnect_s = deadlines.PICK_UP_S if reconnect_s is None else reconnect_s
        self.is_remote = is_remote(self.url)
        self.path: str | None = None
        """This is the path of a local daemon's socket, once it is found."""
        self.was_reached = False
        self._idle: list[S] = []
        self._held: list[S] = []
        _all.add(self)

    def daemon_may_return(self) -> bool:
        """Says whether a daemon that does not answer is worth waiting for.

        A daemon that is stopped removes its socket. One that restarts or dies leaves it.
        """
        return self.is_remote or os.path.exists(self.path or "")

    def has_lost_a_tie(self) -> bool:
        """Says whether a connection that kept a sandbox alive has ended."""
        return any(stream.is_stale() for stream in self._held)

    def add_first(self, stream: S) -> None:
        """Adds the connection by which the daemon was first reached."""
        self.was_reached = True
        self._idle.append(stream)

    def take_idle(self) -> S | None:
        """Returns an idle connection that still works, if there is one."""
        with suppress(IndexError):
            while (stream := self._idle.pop()).is_stale():
                stream.close()
            return stream
        return None

    def give_back(self, stream: S, call: Call[Any], reply: list[Any]) -> None:
        """Keeps a connection for reuse after its call, or closes it."""
        failed = reply[0] == wire.ERROR
        if call.parameters.get("tied") and not failed:
            self._held.append(stream)
        # The daemon closes a connection whose request it could not read, or did not read to its end.
        elif (failed and (call.upload is not None or not reply[2:])) or len(self._idle) >= _MAX_IDLE:
            stream.close()
        else:
            self._idle.append(stream)

    def close(self) -> None:
        """Closes every connection that is not in a call."""
        for streams in (self._idle, self._held):
            with suppress(IndexError):
                while True:
                    streams.pop().close()

    def disown_all(self) -> None:
        """Forgets the connections after a fork, since two processes on one would get each other's replies."""
        for streams in (self._idle, self._held):
            while streams:
                streams.pop().disown()


_all: "WeakSet[Connections[Any]]" = WeakSet()


def _disown_inherited() -> None:
    for connections in _all:
        connections.disown_all()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disown_inherited)
