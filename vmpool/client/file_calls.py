"""The client's methods on a sandbox's files."""

import io
import os
import posixpath
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

from vmpool import limits
from vmpool.client import results
from vmpool.client.call import Call, raw, void
from vmpool.client.calls import GuestPath, Info, SandboxAddress, guest_path
from vmpool.client.results import FileInfo
from vmpool.errors import BadRequest
from vmpool.rpc import wire
from vmpool.text import printable


def _on_path(box: SandboxAddress, path: GuestPath, user: str | None, **more: object) -> Info:
    return {"sandbox": box.id, "path": guest_path(path), "user": user, **more}


def read_file(
    box: SandboxAddress,
    path: GuestPath,
    *,
    offset: int = 0,
    length: int | None = None,
    user: str | None = None,
    timeout_s: float | None = None,
) -> Call[bytes]:
    """Returns a file's bytes, or `length` of them from `offset` on.

    It reads at most 1 GiB. Use `download` for a larger file.
    """
    blocks: list[bytes] = []
    parameters = _on_path(
        box, path, user, offset=offset, length=length, max_bytes=limits.MAX_READ_BYTES, timeout_s=timeout_s
    )
    return Call("file.read", parameters, lambda _: b"".join(blocks), lambda _, data: blocks.append(data))


def download(
    box: SandboxAddress,
    path: GuestPath,
    target: BinaryIO,
    *,
    user: str | None = None,
    timeout_s: float | None = None,
) -> Call[None]:
    """Streams a file from the sandbox into `target`, which must be open for writing bytes."""
    parameters = _on_path(box, path, user, timeout_s=timeout_s)
    return Call("file.read", parameters, lambda _: None, lambda _, data: target.write(data))


class _Blocks:
    """Reads an upload in blocks, and can start it again for a retry."""

    def __init__(self, content: bytes | BinaryIO) -> None:
        self._file = io.BytesIO(content) if isinstance(content, bytes) else content
        self._start: int | None = None
        self._touched = False

    def __iter__(self) -> Iterator[bytes]:
        with suppress(OSError, AttributeError):
            self._start = self._file.tell()
        self._touched = True
        while block := self._file.read(wire.BLOCK_BYTES):
            if not isinstance(block, bytes):
                raise BadRequest("Bad content: open the file in binary mode.")
            yield block

    def rewind(self) -> bool:
        with suppress(OSError, AttributeError):
            if self._start is not None:
                self._file.seek(self._start)
                return True
        return not self._touched


def _remaining_bytes(content: bytes | BinaryIO) -> int | None:
    if isinstance(content, bytes):
        return len(content)
    try:
        return max(0, os.fstat(content.fileno()).st_size - content.tell())
    except (OSError, AttributeError):
        return None


def write_file(
    box: SandboxAddress,
    path: GuestPath,
    content: bytes | str | BinaryIO,
    *,
    mode: int | None = None,
    user: str | None = None,
    timeout_s: float | None = None,
) -> Call[None]:
    """Writes a file in the sandbox, and creates its parent directories.

    An upload that fails leaves an existing file as it was.

    Args:
        path: Where to write the file.
        content: Bytes, text, or a file that is open for reading bytes, which is streamed.
        mode: The permissions, such as `0o755`. By default an existing file keeps its own.
        user: The account to write as, such as `root`.
        timeout_s: How long the transfer may go without progress.
    """
    if isinstance(content, str):
        content = content.encode(errors="surrogateescape")
    elif isinstance(content, bytearray | memoryview):
        content = bytes(content)
    elif not isinstance(content, bytes) and not hasattr(content, "read"):
        raise BadRequest("Bad content: it must be bytes, text, or a file that is open for reading bytes.")
    parameters = _on_path(box, path, user, mode=mode, size=_remaining_bytes(content), timeout_s=timeout_s)
    blocks = _Blocks(content)
    return Call("file.write", parameters, lambda _: None, upload=blocks, rewind=blocks.rewind)


def list_files(
    box: SandboxAddress,
    path: GuestPath = ".",
    *,
    recursive: bool = False,
    limit: int | None = None,
    user: str | None = None,
    timeout_s: float | None = None,
) -> Call[list[FileInfo]]:
    """Lists a directory's entries by name, depth first. With `limit`, it stops after that many.

    It warns of each directory that a recursive listing cannot read.
    """
    entries: list[Any] = []

    def parse(reply: Info) -> list[FileInfo]:
        if unreadable := reply.get("unreadable"):
            names = ", ".join(printable(name, 200) for name in unreadable)
            warnings.warn(
                f'The listing lacks what is in {names}: it cannot be read. Try user="root".', stacklevel=4
            )
        return [results.file_info(posixpath.join(reply["path"], entry[0]), entry) for entry in entries]

    parameters = _on_path(box, path, user, recursive=recursive, first=limit, timeout_s=timeout_s)
    return Call("file.list", parameters, parse, lambda _, batch: entries.extend(batch))


def stat(box: SandboxAddress, path: GuestPath, *, user: str | None = None) -> Call[FileInfo]:
    """Describes a file, a directory or a symbolic link. It does not follow the link."""
    return Call("file.stat", _on_path(box, path, user), lambda reply: results.file_info(*reply))


def make_directory(box: SandboxAddress, path: GuestPath, *, user: str | None = None) -> Call[None]:
    """Creates a directory and its parents. The directory may exist already."""
    return void("file.make_directory", **_on_path(box, path, user))


def make_symlink(
    box: SandboxAddress, path: GuestPath, target: GuestPath, *, user: str | None = None
) -> Call[None]:
    """Creates a symbolic link at `path` that points to `target`."""
    return void("file.make_symlink", **_on_path(box, path, user, target=guest_path(target)))


def move(
    box: SandboxAddress, path: GuestPath, destination: GuestPath, *, user: str | None = None
) -> Call[None]:
    """Moves or renames a file or a directory."""
    return void("file.move", **_on_path(box, path, user, destination=guest_path(destination)))


def remove(
    box: SandboxAddress, path: GuestPath, *, recursive: bool = False, user: str | None = None
) -> Call[None]:
    """Deletes a file or an empty directory. With `recursive`, it deletes a directory's contents too."""
    return void("file.remove", **_on_path(box, path, user, recursive=recursive))


def watch(
    box: SandboxAddress, path: GuestPath = ".", *, recursive: bool = False, user: str | None = None
) -> Call[Info]:
    """Starts recording the changes in a directory, and returns the watch to read them from."""
    return raw("file.watch", **_on_path(box, path, user, recursive=recursive))
