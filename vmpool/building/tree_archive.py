"""Packs a directory into a tar file, and unpacks one so that nothing can land outside its target.

Debian 12's Python has no extraction filters in `tarfile`.
"""

import gzip
import lzma
import os
import shutil
import tarfile
import zlib
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO

from vmpool import limits
from vmpool.text import printable

_BLOCK_BYTES = 4096
_DAMAGE = (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError)


class TooLarge(Exception):
    """An archive's files would take more of the disk than they may."""


def pack_tree(directory: Path, archive: Path) -> None:
    """Writes a directory's content to a tar file."""
    with tarfile.open(archive, "w") as tar:
        for child in sorted(directory.iterdir()):
            tar.add(child, child.name)


def unpack_tree(
    archive: Path, directory: Path, most_bytes: float = float("inf"), readable: bool = False
) -> int:
    """Fills an empty directory from a tar file, which may be compressed, and returns the bytes that took.

    It drops owners, setuid bits and others' right to write. With `readable`, anybody may read every file.
    Raises ValueError for a damaged archive, and for an entry that leads out or is a device or the like.
    """
    tree = _Tree(directory, most_bytes, 0o444 if readable else 0)
    try:
        with tarfile.open(archive) as tar:
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]
                tree.add(tar, member)
            _check_is_whole(tar)
    except _DAMAGE:
        raise ValueError("it is not a tar file, or is damaged or incomplete") from None
    return tree.used_bytes


def _check_is_whole(tar: tarfile.TarFile) -> None:
    """Reads to the end, since `tarfile` takes a damaged or missing header for the archive's end."""
    file = tar.fileobj
    assert file
    file.seek(tar.offset)
    if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise EOFError
    # A compressed file's checksum comes last.
    file.read(1 << 20)


class _Tree:
    """Makes entries only in directories that it made itself, so no link is ever followed."""

    def __init__(self, top: Path, most_bytes: float, least_mode: int) -> None:
        self.used_bytes = 0
        self._top = top
        self._most_bytes = most_bytes
        self._least_mode = least_mode
        self._directories = {PurePosixPath()}
        self._files: set[PurePosixPath] = set()
        self._count = 0

    def add(self, tar: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        name, shown = _plain_name(member.name), printable(member.name, 200)
        for parent in reversed(name.parents):
            self._make_directory(parent, shown)
        if member.isdir():
            self._make_directory(name, shown)
        elif member.issym():
            self._claim(name, shown).symlink_to(member.linkname)
        elif member.islnk():
            if (original := _plain_name(member.linkname)) not in self._files:
                raise ValueError(f"{shown} is a hard link to no earlier file")
            with (self._top / original).open("rb") as source:
                self._write(name, shown, member, source, os.fstat(source.fileno()).st_size)
        elif member.isfile() and (content := tar.extractfile(member)):
            self._write(name, shown, member, content, member.size)
        else:
            raise ValueError(f"{shown} is not a file, a directory or a link")

    def _make_directory(self, name: PurePosixPath, shown: str) -> None:
        if name not in self._directories:
            self._claim(name, shown).mkdir(0o755)
            self._directories.add(name)

    def _write(
        self, name: PurePosixPath, shown: str, member: tarfile.TarInfo, source: IO[bytes], size: int
    ) -> None:
        # As with tar, a later file of the same name wins.
        if name in self._files:
            (self._top / name).unlink()
        with (target := self._claim(name, shown, size)).open("xb") as file:
            shutil.copyfileobj(source, file)
        self._files.add(name)
        target.chmod(member.mode & 0o755 | self._least_mode)
        # Python ignores byte code whose source has another time.
        with suppress(OverflowError):
            os.utime(target, (member.mtime, member.mtime))

    def _claim(self, name: PurePosixPath, shown: str, size: int = 0) -> Path:
        """Counts a new entry, and returns its path."""
        if os.path.lexists(self._top / name):
            raise ValueError(f"{shown} is out of place: a link or a file is in its way")
        self._count += 1
        if self._count > limits.MAX_ARCHIVE_ENTRIES:
            raise ValueError(f"it has more than {limits.MAX_ARCHIVE_ENTRIES} entries, the limit")
        self.used_bytes += max(size, _BLOCK_BYTES)
        if self.used_bytes > self._most_bytes:
            raise TooLarge
        return self._top / name


def _plain_name(text: str) -> PurePosixPath:
    name = PurePosixPath(text)
    if name.is_absolute() or ".." in name.parts:
        raise ValueError(f"{printable(text, 200)} is out of place: it leads out of the archive's folder")
    if len(name.parts) > limits.MAX_ARCHIVE_DEPTH:
        raise ValueError(f"{printable(text, 200)} lies more than {limits.MAX_ARCHIVE_DEPTH} directories deep")
    return name
