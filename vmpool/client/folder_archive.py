"""Reads a local folder as a tar file, block by block, so that nothing is held or written on the way."""

import os
import stat
import tarfile
import warnings
from collections.abc import Iterator

from vmpool.client.directories import names_under
from vmpool.client.ignore_file import IgnoreFile
from vmpool.errors import BadRequest
from vmpool.rpc import wire
from vmpool.text import printable


class FolderArchive:
    """Is an upload of a folder, less what an ignore file leaves out, or of a tar file as it is."""

    def __init__(self, path: str, ignore_file: IgnoreFile) -> None:
        self._path = path
        self._ignore_file = ignore_file

    def __iter__(self) -> Iterator[bytes]:
        pending = bytearray()
        try:
            for piece in self._pieces() if os.path.isdir(self._path) else _blocks_of(self._path):
                pending += piece
                while len(pending) >= wire.BLOCK_BYTES:
                    yield bytes(pending[: wire.BLOCK_BYTES])
                    del pending[: wire.BLOCK_BYTES]
        except OSError as error:
            raise BadRequest(f"Cannot read {printable(str(error.filename))}: {error.strerror}.") from None
        if pending:
            yield bytes(pending)

    def _pieces(self) -> Iterator[bytes]:
        for name in names_under(self._path, self._is_skipped):
            if not self._ignore_file.ignores(name):
                yield from _entry(os.path.join(self._path, name), name)
        yield bytes(2 * tarfile.BLOCKSIZE)

    def _is_skipped(self, name: str) -> bool:
        """Tells whether a directory need not even be listed."""
        is_certain = name.endswith("/") and not self._ignore_file.has_exceptions
        return is_certain and self._ignore_file.ignores(name.removesuffix("/"))


def _entry(path: str, name: str) -> Iterator[bytes]:
    status, info = os.lstat(path), tarfile.TarInfo(name)
    info.mode, info.mtime = stat.S_IMODE(status.st_mode), int(status.st_mtime)
    if stat.S_ISDIR(status.st_mode):
        info.type = tarfile.DIRTYPE
    elif stat.S_ISLNK(status.st_mode):
        info.type, info.linkname = tarfile.SYMTYPE, os.readlink(path)
    elif stat.S_ISREG(status.st_mode):
        info.size = status.st_size
    else:
        warnings.warn(f"Skipped {printable(path)}: it is not a regular file.", stacklevel=1)
        return
    yield info.tobuf(encoding="utf-8")
    if info.isfile():
        yield from _blocks_of(path, info.size)
        yield bytes(-info.size % tarfile.BLOCKSIZE)


def _blocks_of(path: str, expected_bytes: int | None = None) -> Iterator[bytes]:
    with open(path, "rb") as file:
        while block := file.read(wire.BLOCK_BYTES):
            yield block
        if expected_bytes not in (None, file.tell()):
            raise BadRequest(f"{printable(path)} changed while it was being sent. Try again.")
