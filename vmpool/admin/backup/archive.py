"""Writes and reads a backup: a ZIP file of an index, and of the data of each distinct file.

A file's member holds only its blocks that are not all zeros, since a machine's memory and disk are mostly
empty. It is named for the file's checksum.
"""

import os
import stat
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Literal

from pydantic import BaseModel, Field, field_validator

from vmpool.saved.checksums import blocks_with_data, checksum

VERSION = 1
INDEX = "vmpool-backup.json"
IMAGES = "vmpool-images"
"""The directory beside a backup that holds the runtimes and built-in images of its saves, by checksum."""
_BLOCK_BYTES = 64 << 10
_ZEROS = bytes(_BLOCK_BYTES)


class Entry(BaseModel):
    """Describes one file, directory or link of the state directory."""

    path: str
    kind: Literal["file", "directory", "link"]
    mode: int
    modified_ns: int
    size: int = 0
    checksum: str = Field(default="", pattern="^([0-9a-f]{32})?$")
    target: str = ""
    """Of a link."""
    source: str | None = None
    """Where the host had a file that is not in the backup, because it came from a cache."""

    @field_validator("path")
    @classmethod
    def _check_path(cls, path: str) -> str:
        if not path or PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts:
            raise ValueError("it leads out of the state directory")
        return path


class Index(BaseModel):
    """Lists all that a backup holds. Each directory comes before what is in it."""

    version: int = VERSION
    entries: list[Entry] = []
    blocks: dict[str, list[int]] = {}
    """By checksum, the offset of each block in the member."""


def describe_tree(top: Path, name: str) -> Iterator[tuple[Entry, Path]]:
    """Yields an entry for `top`, which the state directory calls `name`, and for all below it."""
    status = top.lstat()
    entry = Entry(path=name, kind="file", mode=stat.S_IMODE(status.st_mode), modified_ns=status.st_mtime_ns)
    if top.is_symlink():
        entry.kind, entry.target = "link", os.readlink(top)
    elif top.is_dir():
        entry.kind = "directory"
    else:
        entry.size, entry.checksum = status.st_size, checksum(top)
    yield entry, top
    if entry.kind == "directory":
        for child in sorted(top.iterdir()):
            yield from describe_tree(child, f"{name}/{child.name}")


def write_member(archive: zipfile.ZipFile, name: str, file: Path) -> list[int]:
    """Stores a file's data, and returns the offsets of its blocks."""
    offsets = []
    with file.open("rb", buffering=0) as source, archive.open(name, "w", force_zip64=True) as member:
        for offset, block in blocks_with_data(source.fileno(), _BLOCK_BYTES):
            if block != _ZEROS[: len(block)]:
                offsets.append(offset)
                member.write(block)
    return offsets


def read_member(archive: zipfile.ZipFile, entry: Entry, offsets: list[int], file: Path) -> None:
    """Writes a file from its member, with holes where it had zeros."""
    with archive.open(entry.checksum) as member, file.open("xb") as target:
        for offset in offsets:
            target.seek(offset)
            target.write(member.read(_BLOCK_BYTES))
        target.truncate(entry.size)
