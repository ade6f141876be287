"""Writes exported files into the one directory of the host's that a model can write to."""

import itertools
import os
import posixpath
import re
import shutil
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from vmpool import limits
from vmpool.client.call import Call
from vmpool.client.calls import SandboxAddress
from vmpool.client.directories import temporary_name
from vmpool.fronts.mcp.backend import Declined

_MAX_STEM_BYTES = 150
_SPARE_DISK_BYTES = 256 << 20
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\.|$)", re.IGNORECASE)


class OutputDirectory:
    """Adds files to a directory. It replaces only its own, unchanged copy of the same file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._written: dict[tuple[str, bytes], tuple[Path, object]] = {}
        """By sandbox and path in it, each copy with its stamp."""

    async def receive(
        self, send: Callable[[Call[Any]], Awaitable[Any]], box: SandboxAddress, path: str
    ) -> Path:
        """Copies a file out of a sandbox, and returns where it is."""
        temporary = self._path / temporary_name()
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            room = max(0, shutil.disk_usage(self._path).free - _SPARE_DISK_BYTES)
            parameters = {"sandbox": box.id, "path": path, "max_bytes": min(room, limits.MAX_FILE_BYTES)}
            with temporary.open("xb") as file:
                reply = await send(Call("file.read", parameters, dict, lambda _, data: file.write(data)))
            source = box.id, posixpath.normpath(reply["path"])
            target = self._earlier_copy(source) or self._reserve(_safe_name(path))
            temporary.replace(target)
            self._written[source] = target, _stamp(target)
        except OSError as error:
            raise Declined(f"Nothing was exported: {self._path}: {error.strerror}.") from None
        finally:
            with suppress(OSError):
                temporary.unlink()
        return target

    def _earlier_copy(self, source: tuple[str, bytes]) -> Path | None:
        target, stamp = self._written.get(source, (None, None))
        return target if target and _stamp(target) == stamp else None

    def _reserve(self, name: PurePosixPath) -> Path:
        """Makes an empty file under the first free form of a name. A link counts as taken."""
        numbered = (f"{name.stem}-{number}{name.suffix}" for number in itertools.count(2))
        candidates = map(self._path.joinpath, itertools.chain([name.name], numbered))
        while True:
            target = next(candidates)
            with suppress(FileExistsError):
                target.touch(exist_ok=False)
                return target


def _stamp(path: Path) -> object:
    with suppress(FileNotFoundError):
        found = os.lstat(path)
        return found.st_ino, found.st_size, found.st_mtime_ns
    return None


def _safe_name(path: str) -> PurePosixPath:
    """Returns a path's last part as a plain name on any system. A hidden file could be a tool's settings."""
    name = "".join(c if c.isprintable() and c not in '\\:*?"<>|' else "_" for c in PurePosixPath(path).name)
    name = name.rstrip(". ") or "file"
    if name[0] in ".-~ " or _WINDOWS_DEVICE.match(name):
        name = f"_{name}"
    whole = PurePosixPath(name)
    return PurePosixPath(whole.stem.encode()[:_MAX_STEM_BYTES].decode(errors="ignore") + whole.suffix[:20])
