"""Keeps the files of a pool's snapshot, with the checksums that tell whether they are still sound."""

import json
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from vmpool.host.files import flush_files
from vmpool.host.keyed_lock import KeyedLock
from vmpool.host.tasks import in_thread
from vmpool.saved.checksums import checksum

_CHECKSUMS = "checksums.json"
_LOCKS = KeyedLock()

Stamps = tuple[tuple[str, int, int, int], ...]
"""Each file's name, inode, size and time of change."""


class CachedSnapshot:
    """Is the snapshot of a pool or a variant. It is a cache, so any damage is cured by building it again."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.partial = directory.with_suffix(".partial")
        # Pools of one template and size share a snapshot, and only one may build or delete it.
        self.lock = _LOCKS[directory]

    def stamps(self) -> Stamps:
        """Gives a value that changes whenever a file is written, replaced or deleted. It reads no data."""
        with suppress(OSError):
            statuses = ((path.name, path.stat()) for path in sorted(self.directory.iterdir()))
            return tuple((name, found.st_ino, found.st_size, found.st_mtime_ns) for name, found in statuses)
        return ()

    def damage(self) -> str | None:
        """Reads every file, and says what is wrong, if anything. Blocks."""
        try:
            expected = dict(json.loads((self.directory / _CHECKSUMS).read_bytes()))
            wrong = [name for name in expected if checksum(self.directory / name) != expected[name]]
        except OSError as error:
            return f"{error.filename or self.directory} cannot be read ({error.strerror})"
        except (ValueError, TypeError):
            wrong = [_CHECKSUMS]
        return f"{self.directory / wrong[0]} is damaged" if wrong else None

    def publish(self) -> None:
        """Turns the files in `partial` into the snapshot. Blocks."""
        checksums = {path.name: checksum(path, dig_holes=True) for path in self.partial.iterdir()}
        (self.partial / _CHECKSUMS).write_text(json.dumps(checksums))
        flush_files(self.partial)
        self.partial.rename(self.directory)

    @asynccontextmanager
    async def discarded_on_failure(self) -> AsyncIterator[None]:
        """Deletes it unless the block succeeds."""
        try:
            yield
        except BaseException:
            await in_thread(self.discard)
            raise

    def discard(self) -> None:
        """Deletes it, with what an unfinished build left. Blocks."""
        for path in (self.directory, self.partial):
            shutil.rmtree(path, ignore_errors=True)
