"""Computes checksums of the large, mostly empty files that hold a machine's memory and disk."""

import errno
import os
from collections.abc import Iterator
from pathlib import Path

import xxhash

from vmpool.host.files import punch_hole

_BLOCK_BYTES = 256 << 10
_ZEROS = bytes(_BLOCK_BYTES)


def blocks_with_data(fd: int, size: int = _BLOCK_BYTES) -> Iterator[tuple[int, bytes]]:
    """Yields the offset and the bytes of each block that holds data, and skips holes."""
    offset = 0
    while True:
        try:
            offset = os.lseek(fd, offset, os.SEEK_DATA) // size * size
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        yield offset, os.pread(fd, size, offset)
        offset += size


def checksum(path: Path, dig_holes: bool = False) -> str:
    """Returns the XXH3-128 of the size, and of each 256 KiB block that is not all zeros, after its offset.

    So it does not matter where a copy has holes. With `dig_holes`, blocks of zeros become holes.
    """
    with path.open("r+b" if dig_holes else "rb", buffering=0) as file:
        digest = xxhash.xxh3_128(os.fstat(file.fileno()).st_size.to_bytes(8))
        for offset, block in blocks_with_data(file.fileno()):
            if block != _ZEROS[: len(block)]:
                digest.update(offset.to_bytes(8))
                digest.update(block)
            elif dig_holes:
                punch_hole(file.fileno(), offset, len(block))
    return digest.hexdigest()


def checksum_of_bytes(data: bytes) -> str:
    """Returns the XXH3-128 of `data` in hex."""
    return xxhash.xxh3_128_hexdigest(data)
