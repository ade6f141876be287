"""Splits files into pieces that are named for their content, and joins them again. All of this blocks."""

import json
import os
import stat
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypedDict

from vmpool.cluster.secret import Secret
from vmpool.saved.checksums import blocks_with_data

PIECE_BYTES = 4 << 20
_HOLE_BYTES = 64 << 10
_ZEROS = bytes(PIECE_BYTES)


class Packed(TypedDict):
    """Describes one file or directory as its pieces."""

    size: int
    mode: int
    is_tree: bool
    """Whether it is a directory, and the pieces are of a tar file."""
    pieces: list[tuple[int, str]]
    """Each one's offset and name. Pieces of zeros are left out."""


Listing = dict[str, Packed]
"""By file name."""
Sources = dict[str, tuple[Path, int]]
"""Where each piece can be read."""


def pieces_in(listings: Iterable[Listing]) -> Iterator[str]:
    """Yields the name of every piece."""
    return (name for listing in listings for packed in listing.values() for _, name in packed["pieces"])


def are_same(one: Listing, other: Listing) -> bool:
    """Compares two listings. Either may have been through JSON, which has no tuples."""
    return json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)


def pack(paths: Iterable[Path], scratch: Path, secret: Secret, sources: Sources) -> Listing:
    """Lists files as pieces, and adds to `sources` where each can be read."""
    listing = {}
    for path in paths:
        file = _tar_of(path, scratch) if path.is_dir() else path
        with file.open("rb") as opened:
            blocks = blocks_with_data(opened.fileno(), PIECE_BYTES)
            pieces = [(at, secret.name_for(data)) for at, data in blocks if data != _ZEROS[: len(data)]]
        sources |= {name: (file, offset) for offset, name in pieces}
        status = file.stat()
        listing[path.name] = Packed(
            size=status.st_size, mode=stat.S_IMODE(status.st_mode), is_tree=file != path, pieces=pieces
        )
    return listing


def read_piece(file: Path, offset: int) -> bytes:
    """Reads the piece at an offset."""
    with file.open("rb", buffering=0) as opened:
        return os.pread(opened.fileno(), PIECE_BYTES, offset)


def write_piece(file: Path, offset: int, data: bytes) -> None:
    """Writes a piece, and leaves its blocks of zeros as holes."""
    with file.open("r+b") as opened:
        for at in range(0, len(data), _HOLE_BYTES):
            if (block := data[at : at + _HOLE_BYTES]) != _ZEROS[: len(block)]:
                opened.seek(offset + at)
                opened.write(block)


def finish(file: Path, packed: Packed) -> None:
    """Sets a whole file's size and mode, and unpacks it if it stands for a directory."""
    os.truncate(file, packed["size"])
    file.chmod(packed["mode"])
    if packed["is_tree"]:
        with tarfile.open(file) as archive:
            file.unlink()
            # It is sealed, and a node is trusted with more than its links and modes.
            archive.extraction_filter = lambda member, _: member
            archive.extractall(file, numeric_owner=True)


def _tar_of(tree: Path, scratch: Path) -> Path:
    file = scratch / os.urandom(8).hex()
    with tarfile.open(file, "w", format=tarfile.GNU_FORMAT) as archive:
        archive.add(tree, ".")
    return file
