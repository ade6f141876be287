"""Copies and opens files on the host."""

import ctypes
import errno
import fcntl
import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_FICLONE = 0x40049409
_KEEP_SIZE, _PUNCH_HOLE = 1, 2
_fallocate = ctypes.CDLL(None).fallocate
_fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


def reserve_blocks(fd: int, offset: int, length: int) -> bool:
    """Gives a file blocks for later writes without changing its size, and says whether that worked."""
    return bool(_fallocate(fd, _KEEP_SIZE, offset, length) == 0)


def punch_hole(fd: int, offset: int, length: int) -> None:
    """Frees a range of a file's blocks, where the file system can."""
    _fallocate(fd, _KEEP_SIZE | _PUNCH_HOLE, offset, length)


def clone_file(source: Path, target: Path) -> None:
    """Shares the blocks where the file system can, and elsewhere copies only those that hold data."""
    with source.open("rb") as reading, target.open("xb") as writing:
        source_fd, target_fd = reading.fileno(), writing.fileno()
        with suppress(OSError):
            fcntl.ioctl(target_fd, _FICLONE, source_fd)
            return
        os.ftruncate(target_fd, os.fstat(source_fd).st_size)
        position = 0
        while True:
            try:
                position = os.lseek(source_fd, position, os.SEEK_DATA)
            except OSError as error:
                if error.errno == errno.ENXIO:
                    return
                raise
            end = os.lseek(source_fd, position, os.SEEK_HOLE)
            os.lseek(target_fd, position, os.SEEK_SET)
            # Unlike copy_file_range, this works from one file system to another.
            while position < end and (sent := os.sendfile(target_fd, source_fd, position, end - position)):
                position += sent


def remove_if_present(path: str) -> None:
    """Removes a file if it exists.

    On a read-only file system, `unlink` fails even for a file that does not exist.
    """
    if os.path.lexists(path):
        os.unlink(path)


def flush_files(directory: Path) -> None:
    """Syncs a directory's files, so that a power cut leaves no damaged one under a finished name."""
    for path in directory.iterdir():
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())


def flush_directory(directory: str | Path) -> None:
    """Syncs a directory's entries to the disk."""
    fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def flush_tree(top: Path) -> None:
    """Syncs the directories and the new files under `top` to the disk."""
    for directory, _, names in os.walk(top):
        for path in (Path(directory, name) for name in names):
            # A file with another name was flushed when it was made.
            if not path.is_symlink() and path.stat().st_nlink == 1:
                with path.open("rb") as file:
                    os.fsync(file.fileno())
        flush_directory(directory)


def write_secret(path: Path, data: bytes) -> None:
    """Writes a file that only its owner can read, and that is whole or absent."""
    fresh = path.with_suffix(".new")
    with open(os.open(fresh, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    fresh.rename(path)


def file_digest(path: Path, algorithm: str = "sha256") -> str:
    """Returns a file's digest in hex."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def file_identity(path: Path) -> str:
    """Returns a file's size and time of change, which tell cheaply whether it was replaced."""
    status = path.stat()
    return f"{status.st_size}:{status.st_mtime_ns}"


@contextmanager
def untrusted_socket(path: Path) -> Iterator[str]:
    """Gives a short address for a socket in a directory that a jailed process owns. No link is followed."""
    fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        if not stat.S_ISSOCK(os.fstat(fd).st_mode):
            raise OSError(errno.ENOTSOCK, os.strerror(errno.ENOTSOCK), str(path))
        yield f"/proc/self/fd/{fd}"
    finally:
        os.close(fd)


def copy_untrusted_file(source: Path, target: Path) -> None:
    """Copies a file out of a jail, as root's and read-only. No link is followed."""
    fd = os.open(source, os.O_PATH | os.O_NOFOLLOW)
    try:
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            raise OSError(errno.EINVAL, "Not a regular file", str(source))
        clone_file(Path(f"/proc/self/fd/{fd}"), target)
    finally:
        os.close(fd)
    target.chmod(0o444)


def take_untrusted_file(source: Path, target: Path) -> None:
    """Moves a file out of a jail, and makes it root's and read-only. No link is followed."""
    try:
        source.rename(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        copy_untrusted_file(source, target)
    if not stat.S_ISREG(target.lstat().st_mode):
        target.unlink()
        raise OSError(errno.EINVAL, "Not a regular file", str(source))
    os.chown(target, 0, 0)
    target.chmod(0o444)
