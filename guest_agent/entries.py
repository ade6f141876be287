"""Describes a file for the host, and keeps the metadata that a caller gave it."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from guest_agent.accounts import owner_names
from guest_agent.protocol import MAX_METADATA_BYTES

_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}
# Programs written for E2B look for metadata under this name.
_METADATA = "user.e2b."


def _type(mode: int) -> str:
    return _TYPES.get(stat.S_IFMT(mode), "other")


def set_metadata(fd: int, metadata: dict[str, str]) -> None:
    """Replaces the metadata in a file's extended attributes."""
    with suppress(OSError):
        for attribute in os.listxattr(fd):
            if attribute.startswith(_METADATA):
                os.removexattr(fd, attribute)
    for name, value in metadata.items():
        os.setxattr(fd, _METADATA + name, value.encode())


def _metadata(path: bytes) -> dict[str, str]:
    found, room = {}, MAX_METADATA_BYTES
    with suppress(OSError):
        for attribute in os.listxattr(path):
            if attribute.startswith(_METADATA):
                name, value = attribute.removeprefix(_METADATA), os.getxattr(path, attribute)
                if (room := room - len(os.fsencode(name)) - len(value)) >= 0:
                    found[name] = value.decode(errors="ignore")
    return found


def describer(details: bool) -> Callable[[bytes, bytes], list[Any]]:
    """Returns a function that describes a file.

    With `details` a link's target is resolved, and that target's type and metadata are added.
    """
    users, groups = owner_names("/etc/passwd"), owner_names("/etc/group")

    def describe(path: bytes, name: bytes) -> list[Any]:
        info = os.lstat(path)
        is_link = stat.S_ISLNK(info.st_mode)
        target = None
        if is_link:
            target = os.path.realpath(path) if details else os.readlink(path)
        entry = [
            name,
            _type(info.st_mode),
            info.st_size,
            stat.S_IMODE(info.st_mode),
            info.st_mtime,
            users.get(info.st_uid, str(info.st_uid)),
            groups.get(info.st_gid, str(info.st_gid)),
            target,
        ]
        if not details:
            return entry
        with suppress(OSError):
            if is_link:
                info = os.stat(path)
        return [*entry, _type(info.st_mode), _metadata(path)]

    return describe
