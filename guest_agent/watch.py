"""Watches a directory with inotify, as a background job."""

import os
import struct
from contextlib import suppress

from guest_agent import libc
from guest_agent.accounts import acting_as, find_actor, resolve
from guest_agent.entries import describer
from guest_agent.layout import UPLOAD_PREFIX
from guest_agent.loop import loop
from guest_agent.protocol import pack
from guest_agent.task import Task

_EVENT = struct.Struct("iIII")
_MOVED_AWAY = 0x40
_KINDS = {
    0x2: "modified",
    0x4: "attributes",
    _MOVED_AWAY: "removed",
    0x80: "created",
    0x100: "created",
    0x200: "removed",
}
_OVERFLOW = 0x4000
_IGNORED = 0x8000
_ONLY_DIRECTORY = 0x0100_0000
_IS_DIRECTORY = 0x4000_0000


class _Watch:
    """Reports the changes in a directory as a task's events."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._account = find_actor(task.arguments)
        self._root = resolve(task.arguments, task.arguments["path"])
        self._describe = describer(details=True) if task.arguments.get("with_entries") else None
        self._upload: int | None = None
        """What links the two halves of the rename that ends an upload."""
        self._directories: dict[int, bytes] = {}
        self._fd = libc.call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
        try:
            self._add(b"", announce=False)
        except BaseException:
            os.close(self._fd)
            raise
        loop.add_reader(self._fd, self._readable)
        task.on_stop = self._stop

    def _add(self, directory: bytes, announce: bool) -> None:
        path = os.path.join(self._root, directory)
        with acting_as(self._account):
            watch = libc.call("inotify_add_watch", self._fd, path, sum(_KINDS) | _ONLY_DIRECTORY)
            self._directories[watch] = directory
            entries = list(os.scandir(path)) if self._task.arguments.get("recursive") else []
        for entry in entries:
            if not entry.name.startswith(UPLOAD_PREFIX):
                name = os.path.join(directory, entry.name)
                # What was put into a new directory before its watch began raised no event.
                if announce:
                    self._report("created", name)
                with suppress(OSError):
                    if entry.is_dir(follow_symlinks=False):
                        self._add(name, announce)

    def _report(self, kind: str, name: bytes) -> None:
        event: list[object] = [kind, name]
        if self._task.arguments.get("details"):
            event.append(None)
            if self._describe and kind not in ("removed", "renamed"):
                path = os.path.normpath(os.path.join(self._root, name))
                with suppress(OSError), acting_as(self._account):
                    event[-1] = self._describe(path, path)
        self._task.emit("events", pack(event))

    def _kinds(self, mask: int, cookie: int, name: bytes) -> list[str]:
        """Names the events to report.

        An upload looks like a write to its file, and not like the rename that it is.
        """
        if os.path.basename(name).startswith(UPLOAD_PREFIX):
            self._upload = cookie or self._upload
            return []
        if cookie == self._upload:
            return ["created", "attributes", "modified"]
        if mask & _MOVED_AWAY and self._task.arguments.get("details"):
            return ["renamed"]
        return [_KINDS[mask & sum(_KINDS)]]

    def _readable(self) -> None:
        data = os.read(self._fd, 1 << 16)
        position = 0
        while position < len(data):
            watch, mask, cookie, size = _EVENT.unpack_from(data, position)
            position += _EVENT.size + size
            if mask & _OVERFLOW:
                self._report("overflow", b"")
            elif mask & _IGNORED:
                self._directories.pop(watch, None)
            elif watch in self._directories and mask & sum(_KINDS) in _KINDS:
                name = os.path.join(self._directories[watch], data[position - size : position].rstrip(b"\0"))
                kinds = self._kinds(mask, cookie, name)
                for kind in kinds:
                    self._report(kind, name)
                if "created" in kinds and mask & _IS_DIRECTORY and self._task.arguments.get("recursive"):
                    with suppress(OSError):
                        self._add(name, announce=True)

    def _stop(self) -> None:
        loop.remove_reader(self._fd)
        os.close(self._fd)
        self._task.finish({"stopped": self._task.stop_reason})


def start(task: Task) -> None:
    """Starts a watch, which runs until its task is stopped."""
    _Watch(task)
