"""Serves file calls. Each is a generator whose short steps run as the user, between other work."""

import errno
import os
import stat
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from typing import Any, BinaryIO

from guest_agent.accounts import Account, acting_as, find_account, find_actor, resolve
from guest_agent.entries import describer, set_metadata
from guest_agent.layout import UPLOAD_PREFIX
from guest_agent.loop import Timer, loop
from guest_agent.operation import Operation
from guest_agent.protocol import CHUNK_BYTES, pack
from guest_agent.settings import settings
from guest_agent.task import Result, describe_failure

# A step yields whether it needs more input before the next.
Steps = Generator[bool, None, Result]
_ENTRIES_PER_STEP = 16
_STEP_S = 0.02
_MAX_COPIED_BYTES = 16 << 20


class _Stepper:
    """Runs a file call's steps as its input and its room for output allow."""

    def __init__(self, operation: Operation, call: Callable[[Operation, bytes], Steps]) -> None:
        self._operation = operation
        self._account = find_actor(operation.arguments)
        self._steps = call(operation, resolve(operation.arguments, operation.arguments["path"]))
        self._needs_input = False
        self._next: Timer | None = None
        operation.on_input = operation.on_drain = self._schedule
        operation.on_stop = self._stop
        self._step()

    def _schedule(self) -> None:
        operation = self._operation
        starved = self._needs_input and not (operation.input or operation.input_ended)
        if not (self._next or starved or operation.full):
            self._next = loop.call_later(0, self._step)

    def _step(self) -> None:
        self._next = None
        try:
            with acting_as(self._account):
                self._needs_input = next(self._steps)
        except StopIteration as end:
            self._operation.finish(end.value)
        except Exception as error:
            self._operation.finish(describe_failure(error))
        else:
            if self._operation.arguments.get("while_moving"):
                self._operation.restart_clock()
            self._schedule()

    def _stop(self) -> None:
        if self._next:
            self._next.cancel()
        with acting_as(self._account):
            self._steps.close()
        self._operation.finish({"failure": self._operation.stop_reason})


def _user(operation: Operation) -> Account:
    return find_account(operation.arguments.get("user"))


def _make_directories(operation: Operation, path: bytes) -> None:
    """Makes a directory and its parents. The new ones are the user's, also in a privileged call."""
    missing, above = [], os.path.realpath(path)
    while operation.arguments.get("privileged") and not os.path.lexists(above):
        missing.append(above)
        above = os.path.dirname(above)
    os.makedirs(path, exist_ok=True)
    for made in missing:
        os.lchown(made, _user(operation).uid, _user(operation).gid)


def _handler(call: Callable[[Operation, bytes], Steps]) -> Callable[[Operation], None]:
    def begin(operation: Operation) -> None:
        _Stepper(operation, call)

    return begin


def _require_regular(mode: int) -> None:
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "Not a regular file; use a command for pipes and devices")


def _too_large(limit: int) -> OSError:
    return OSError(errno.EFBIG, f"Larger than {limit >> 20} MiB, the limit for this call")


def _read(operation: Operation, path: bytes) -> Steps:
    arguments = operation.arguments
    # Checked before opening, which on a FIFO or a device has effects of its own.
    _require_regular(os.stat(path).st_mode)
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        limit, length = arguments["max_bytes"], arguments.get("length")
        expected = size - arguments["offset"]
        if (expected if length is None else min(expected, length)) > limit:
            raise _too_large(limit)
        if arguments["offset"]:
            file.seek(arguments["offset"])
        total = 0
        # To the end and not to the size, which for a file in /proc is zero.
        while data := file.read(CHUNK_BYTES if length is None else min(CHUNK_BYTES, length - total)):
            total += len(data)
            if total > limit:
                raise _too_large(limit)
            operation.emit("data", data)
            if len(data) == CHUNK_BYTES:
                yield False
    return {"path": path, "size": size}


def _write(operation: Operation, path: bytes) -> Steps:
    """Receives the whole upload in a temporary file, so that a failure leaves the old content."""
    if path.endswith(b"/"):
        _require_regular(stat.S_IFDIR)
    named, path = os.path.normpath(path), os.path.realpath(path)
    old = None
    with suppress(FileNotFoundError):
        old = os.stat(path)
        _require_regular(old.st_mode)
        os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
    directory = os.path.dirname(path)
    _make_directories(operation, directory)
    may_rename = not old or (
        old.st_nlink == 1
        and os.geteuid() in (0, old.st_uid)
        and os.access(directory, os.W_OK, effective_ids=True)
    )
    temporary = os.path.join(directory if may_rename else b"/tmp", UPLOAD_PREFIX + operation.name.encode())
    try:
        with open(temporary, "x+b") as upload:
            while True:
                upload.write(operation.take_input())
                if operation.input_ended:
                    break
                yield True
            # Links and watchers follow the inode, so only a large file is replaced to save the copy.
            if old and (upload.tell() <= _MAX_COPIED_BYTES or not may_rename):
                _overwrite(operation, path, upload)
            else:
                if old:
                    _inherit(upload.fileno(), old)
                _set_attributes(operation, upload.fileno())
                upload.flush()
                os.rename(temporary, path)
    finally:
        with suppress(OSError):
            os.unlink(temporary)
    return {"path": named}


def _overwrite(operation: Operation, path: bytes, upload: BinaryIO) -> None:
    """Moves an upload's content into an existing file. It works backwards, and so needs no more disk."""
    size = upload.tell()
    with open(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "wb") as file:
        _set_attributes(operation, file.fileno())
        for start in reversed(range(0, size, CHUNK_BYTES)):
            upload.seek(start)
            chunk = upload.read()
            upload.truncate(start)
            file.seek(start)
            file.write(chunk)
        file.truncate(size)


def _inherit(fd: int, old: os.stat_result) -> None:
    with suppress(PermissionError):
        os.fchown(fd, old.st_uid, old.st_gid)
    os.fchmod(fd, stat.S_IMODE(old.st_mode))


def _set_attributes(operation: Operation, fd: int) -> None:
    if (metadata := operation.arguments.get("metadata")) is not None:
        set_metadata(fd, metadata)
    if operation.arguments.get("privileged") and os.geteuid() == 0:
        os.fchown(fd, _user(operation).uid, _user(operation).gid)
    if (mode := operation.arguments.get("mode")) is not None:
        os.fchmod(fd, mode)


def _stat(operation: Operation, path: bytes) -> Steps:
    yield from ()
    name = os.path.basename(os.path.normpath(path))
    entry = describer(operation.arguments.get("details", False))(path, name)
    return {"entry": entry, "path": os.path.normpath(path)}


def _walk(root: bytes, depth: int, details: bool, unreadable: list[bytes]) -> Iterator[list[Any]]:
    """Goes depth first and by name, and follows no link."""
    describe = describer(details)
    pending = [(name, 1) for name in sorted(os.listdir(root), reverse=True)]
    while pending:
        name, level = pending.pop()
        path = os.path.join(root, name)
        try:
            entry = describe(path, name)
            yield entry
            if entry[1] == "directory" and level < depth:
                pending += [
                    (name + b"/" + child, level + 1) for child in sorted(os.listdir(path), reverse=True)
                ]
        except FileNotFoundError:
            continue
        except OSError:
            unreadable.append(name)


def _list(operation: Operation, path: bytes) -> Steps:
    unreadable: list[bytes] = []
    batch: list[list[Any]] = []
    more = False
    entries = _walk(path, operation.arguments["depth"], operation.arguments.get("details", False), unreadable)
    for count, entry in enumerate(entries):
        if more := count == operation.arguments["max_entries"]:
            break
        batch.append(entry)
        if len(batch) == _ENTRIES_PER_STEP:
            operation.emit("entries", pack(batch))
            batch.clear()
            yield False
    operation.emit("entries", pack(batch))
    return {"path": os.path.normpath(path), "more": more, "unreadable": unreadable[:16]}


def _make_directory(operation: Operation, path: bytes) -> Steps:
    yield from ()
    if operation.arguments.get("must_be_new") and os.path.lexists(path):
        number = errno.EEXIST if os.path.isdir(path) else errno.ENOTDIR
        raise OSError(number, os.strerror(number))
    _make_directories(operation, path)
    return {}


def _set_workdir(operation: Operation, path: bytes) -> Steps:
    yield from ()
    _make_directories(operation, path)
    if not os.access(path, os.W_OK | os.X_OK, effective_ids=True):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    settings.chosen_workdir = os.fsdecode(os.path.normpath(path))
    return {}


def _make_symlink(operation: Operation, path: bytes) -> Steps:
    yield from ()
    if os.path.islink(path):
        os.unlink(path)
    os.symlink(operation.arguments["target"], path)
    return {}


def _move(operation: Operation, path: bytes) -> Steps:
    destination = resolve(operation.arguments, operation.arguments["destination"])
    os.lstat(path)
    _make_directories(operation, os.path.dirname(destination.rstrip(b"/")))
    yield from ()
    try:
        os.rename(path, destination)
    except OSError as error:
        if error.errno == errno.EXDEV:
            raise OSError(errno.EXDEV, "It cannot be moved in one step; run the command `mv`") from None
        raise
    return {}


def _remove(operation: Operation, path: bytes) -> Steps:
    path = path.rstrip(b"/") or b"/"
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        os.unlink(path)
        return {}
    if operation.arguments.get("recursive"):
        yield from empty_directory(path)
    os.rmdir(path)
    return {}


def empty_directory(path: bytes) -> Iterator[bool]:
    """Removes all that is in a directory. It holds one descriptor and no long path, however deep the tree."""
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    fd = os.open(path, flags)
    names = os.listdir(fd)
    above: list[tuple[int, list[str]]] = []
    step_ends_at = time.monotonic() + _STEP_S

    def enter(name: str) -> None:
        nonlocal fd
        left, fd = fd, os.open(name, flags, dir_fd=fd)
        os.close(left)

    try:
        while names or above:
            if not names:
                inode, names = above.pop()
                enter("..")
                if os.fstat(fd).st_ino != inode:
                    raise OSError(errno.EBUSY, "A directory in it was moved while it was being removed")
                os.rmdir(names.pop(), dir_fd=fd)
            elif stat.S_ISDIR(os.lstat(names[-1], dir_fd=fd).st_mode):
                above.append((os.fstat(fd).st_ino, names))
                enter(names[-1])
                names = os.listdir(fd)
            else:
                os.unlink(names.pop(), dir_fd=fd)
            if time.monotonic() > step_ends_at:
                yield False
                step_ends_at = time.monotonic() + _STEP_S
    finally:
        os.close(fd)


HANDLERS = {
    "file.read": _handler(_read),
    "file.write": _handler(_write),
    "file.stat": _handler(_stat),
    "file.list": _handler(_list),
    "file.make_directory": _handler(_make_directory),
    "file.set_workdir": _handler(_set_workdir),
    "file.make_symlink": _handler(_make_symlink),
    "file.move": _handler(_move),
    "file.remove": _handler(_remove),
}
