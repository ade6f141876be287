"""Watches a directory with inotify, as a background job."""

import os
import struct
from contextlib import suppress

from guest_agent import libc
from guest_agent.accounts import acting_as, find_account
from guest_agent.loop import loop
from guest_agent.protocol import pack
from guest_agent.task import Task

_EVENT = struct.Struct("iIII")
_KINDS = {
    0x2: "modified",
    0x4: "attributes",
    0x40: "removed",
    0x80: "created",
    0x100: "created",
    0x200: "removed",
}
_OVERFLOW = 0x4000
_IGNORED = 0x8000
_ONLY_DIRECTORY = 0x0100_0000
_IS_DIRECTORY = 0x4000_0000


class _Watch:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._account = find_account(task.arguments.get("user"))
        self._root = self._account.resolve(task.arguments["path"])
        self._directories: dict[int, bytes] = {}
        self._fd = libc.call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
        try:
            with acting_as(self._account):
                self._add(b"", announce=False)
        except BaseException:
            os.close(self._fd)
            raise
        loop.add_reader(self._fd, self._readable)
        task.on_stop = self._stop

    def _add(self, directory: bytes, announce: bool) -> None:
        path = os.path.join(self._root, directory)
        self._directories[libc.call("inotify_add_watch", self._fd, path, sum(_KINDS) | _ONLY_DIRECTORY)] = (
            directory
        )
        if self._task.arguments.get("recursive"):
            for entry in list(os.scandir(path)):
                name = os.path.join(directory, entry.name)
                # What was put into a new directory before its watch began raised no event.
                if announce:
                    self._report("created", name)
                with suppress(OSError):
                    if entry.is_dir(follow_symlinks=False):
                        self._add(name, announce)

    def _report(self, kind: str, name: bytes) -> None:
        self._task.emit("events", pack([kind, name]))

    def _readable(self) -> None:
        data = os.read(self._fd, 1 << 16)
        position = 0
        while position < len(data):
            watch, mask, _, size = _EVENT.unpack_from(data, position)
            position += _EVENT.size + size
            if mask & _OVERFLOW:
                self._report("overflow", b"")
            elif mask & _IGNORED:
                self._directories.pop(watch, None)
            elif watch in self._directories and (kind := _KINDS.get(mask & sum(_KINDS))):
                name = os.path.join(self._directories[watch], data[position - size : position].rstrip(b"\0"))
                self._report(kind, name)
                if kind == "created" and mask & _IS_DIRECTORY and self._task.arguments.get("recursive"):
                    with suppress(OSError), acting_as(self._account):
                        self._add(name, announce=True)

    def _stop(self) -> None:
        loop.remove_reader(self._fd)
        os.close(self._fd)
        self._task.finish({})


def start(task: Task) -> None:
    _Watch(task)
