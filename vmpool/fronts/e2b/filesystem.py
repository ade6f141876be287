"""Serves the procedures on directories, entries and watches."""

import errno
import posixpath
import stat
from collections.abc import Awaitable
from typing import Annotated, Any

from pydantic import Field

from vmpool.errors import FileError, NotFound
from vmpool.fronts.e2b import connect
from vmpool.fronts.e2b.connect import Message, Procedure
from vmpool.fronts.e2b.exchange import Exchange, as_json
from vmpool.fronts.e2b.failures import Failure
from vmpool.fronts.e2b.views import moment
from vmpool.text import decoded

_KINDS = {"directory": stat.S_IFDIR, "symlink": stat.S_IFLNK}
_EVENTS = {
    "created": "EVENT_TYPE_CREATE",
    "modified": "EVENT_TYPE_WRITE",
    "removed": "EVENT_TYPE_REMOVE",
    "renamed": "EVENT_TYPE_RENAME",
    "attributes": "EVENT_TYPE_CHMOD",
}
_DIRECTORY_BYTES = 4096


class OnPath(Message):
    """Names a path."""

    path: str = ""


class Listing(OnPath):
    """Asks for a directory's entries, to a depth."""

    depth: int = 0


class Move(Message):
    """Asks to move a file or a directory."""

    source: str
    destination: str


class Watch(OnPath):
    """Asks to watch a directory."""

    recursive: bool = False
    includeEntry: bool = False


class OnWatcher(Message):
    """Names a watcher, whose id is its job's number."""

    watcherId: Annotated[str, Field(max_length=18)]

    @property
    def job(self) -> int:
        if not (self.watcherId.isascii() and self.watcherId.isdigit()):
            raise NotFound("There is no such watcher.")
        return int(self.watcherId)


def on_path(path: str, user: str | None) -> dict[str, Any]:
    """Returns the parameters of a file call.

    On E2B a file call has root's permissions, whichever user it names.
    """
    return {"path": path, "user": user, "privileged": True, "details": True}


def _on_path(exchange: Exchange, path: str) -> dict[str, Any]:
    return on_path(path, connect.user_of(exchange))


def _entry(path: bytes, entry: tuple[Any, ...]) -> dict[str, Any]:
    _, kind, size, mode, changed_at, owner, group, target, target_kind, metadata = entry
    if kind == "directory" and not size:
        size = _DIRECTORY_BYTES
    link = {} if target is None else {"symlinkTarget": decoded(target), "isSymlink": True}
    return {
        "name": decoded(posixpath.basename(path)),
        "path": decoded(path),
        "type": "FILE_TYPE_DIRECTORY" if target_kind == "directory" else "FILE_TYPE_FILE",
        "size": str(size),
        "mode": mode & 0o777,
        "permissions": stat.filemode(_KINDS.get(kind, stat.S_IFREG) | mode),
        "owner": owner,
        "group": group,
        "modifiedTime": moment(changed_at),
        "metadata": metadata,
        **link,
    }


async def describe(exchange: Exchange, request: OnPath) -> dict[str, Any]:
    """Describes a file or a directory."""
    try:
        return {"entry": _entry(*await exchange.call_inside("file.stat", _on_path(exchange, request.path)))}
    except FileError as error:
        # Nothing exists below a file, and `exists()` must say so.
        raise FileError(str(error), errno.ENOENT if error.errno == errno.ENOTDIR else error.errno) from None


async def make_directory(exchange: Exchange, request: OnPath) -> dict[str, Any]:
    """Makes a directory that must be new, and describes it."""
    await exchange.call_inside(
        "file.make_directory", _on_path(exchange, request.path) | {"must_be_new": True}
    )
    return await describe(exchange, request)


async def move(exchange: Exchange, request: Move) -> dict[str, Any]:
    """Moves a file or a directory, and describes it in its new place."""
    parameters = _on_path(exchange, request.source) | {"destination": request.destination}
    await exchange.call_inside("file.move", parameters)
    return await describe(exchange, OnPath(path=request.destination))


async def remove(exchange: Exchange, request: OnPath) -> None:
    """Removes a path with all that is under it. A missing one is no error."""
    if not request.path:
        raise Failure(400, "Give the path to remove.")
    try:
        await exchange.call_inside("file.remove", _on_path(exchange, request.path) | {"recursive": True})
    except FileError as error:
        if error.errno != errno.ENOENT:
            raise


async def list_directory(exchange: Exchange, request: Listing) -> None:
    """Lists a directory. It streams its one message, which can be larger than the daemon should hold."""
    lead = b'{"entries":['

    def emit(_: str, entries: list[tuple[Any, ...]]) -> Awaitable[None] | None:
        nonlocal lead
        if not entries:
            return None
        text = lead + as_json([_entry(posixpath.join(root, entry[0]), entry) for entry in entries])[1:-1]
        lead = b","
        return exchange.write(text)

    parameters = _on_path(exchange, request.path)
    root, _ = await exchange.call_inside("file.stat", parameters)
    exchange.reply_headers["content-type"] = "application/json"
    await exchange.call_inside("file.list", parameters | {"depth": request.depth or 1}, emit=emit)
    await exchange.end(b"]}" if exchange.has_begun else b"{}")


def _watching(exchange: Exchange, request: Watch) -> dict[str, Any]:
    return _on_path(exchange, request.path) | {
        "recursive": request.recursive,
        "with_entries": request.includeEntry,
    }


def _event(kind: str, name: bytes, entry: tuple[Any, ...] | None) -> dict[str, Any]:
    if kind == "overflow":
        raise Failure(500, "The directory changed faster than it was read, and events were lost. List it.")
    return {
        "name": decoded(name),
        "type": _EVENTS[kind],
        **({"entry": _entry(entry[0], entry)} if entry else {}),
    }


async def watch(exchange: Exchange, request: Watch) -> None:
    """Streams a directory's changes until the time-out."""

    def emit(stream: str, data: Any) -> Awaitable[None]:
        return exchange.write(
            connect.frame({"filesystem": _event(*data)} if stream == "event" else {"start": {}})
        )

    parameters = _watching(exchange, request) | {"timeout_s": connect.timeout_s(exchange)}
    with connect.kept_alive(exchange, {"keepalive": {}}):
        await exchange.call_inside("watch.follow", parameters, emit=emit)
    raise Failure(504, "The watch reached its time-out.")


async def create_watcher(exchange: Exchange, request: Watch) -> dict[str, Any]:
    """Starts a watch whose events the client polls for."""
    return {
        "watcherId": str((await exchange.call_inside("file.watch", _watching(exchange, request)))["number"])
    }


async def take_events(exchange: Exchange, request: OnWatcher) -> dict[str, Any]:
    """Returns a watcher's events since the last poll."""
    taken = await exchange.call_inside("watch.take", {"job": request.job})
    if not taken["running"]:
        raise NotFound("The watcher was removed.")
    return {"events": [_event(*event) for event in taken["events"]]}


async def remove_watcher(exchange: Exchange, request: OnWatcher) -> None:
    """Stops a watcher."""
    await exchange.call_inside("job.stop", {"job": request.job})


PROCEDURES = {
    "/filesystem.Filesystem/Stat": Procedure(OnPath, describe),
    "/filesystem.Filesystem/MakeDir": Procedure(OnPath, make_directory),
    "/filesystem.Filesystem/Move": Procedure(Move, move),
    "/filesystem.Filesystem/Remove": Procedure(OnPath, remove),
    "/filesystem.Filesystem/ListDir": Procedure(Listing, list_directory),
    "/filesystem.Filesystem/WatchDir": Procedure(Watch, watch, streams=True),
    "/filesystem.Filesystem/CreateWatcher": Procedure(Watch, create_watcher),
    "/filesystem.Filesystem/GetWatcherEvents": Procedure(OnWatcher, take_events),
    "/filesystem.Filesystem/RemoveWatcher": Procedure(OnWatcher, remove_watcher),
}
