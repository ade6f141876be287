"""Holds what a template's build runs in its sandbox, which may have neither tar nor a shell.

The host also uses `pack`, for the build's context.
"""

import glob
import json
import marshal
import os
import shutil
import signal
import stat
import sys
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

from guest_agent.file_modes import changed_mode

ORDER_VARIABLE = "VMPOOL_BUILD_ORDER"
UPLOAD = "/.vmpool-upload.tar"
NAMED_FILE = {"VMPOOL.named_file": "1"}
"""Marks a file that was named itself, and not found in a directory."""
_MOUNT_POINTS = ("/proc", "/sys", "/dev", "/.vmpool", "/var/lib/docker")
_NOT_THE_IMAGES = ("/etc/hostname", "/etc/hosts", "/etc/resolv.conf", "/var/log/vmpool", UPLOAD)
_COVERED = "/.vmpool-covered"
"""Holds what the mounts of a RUN cover: a numbered directory for each."""
_LISTING = "/dev/shm/.vmpool-listing"
"""Holds a mark of each file's state, as of the last layer."""
_BEGAN = "/dev/shm/.vmpool-began"
"""Is older than all that the build wrote."""
_REMOVED = {"VMPOOL.removed": "1"}
"""Marks an entry of a layer that stands for a path which is gone."""
_BUFFER_BYTES = 1 << 20


class BuildError(Exception):
    """Says why a step of a build cannot be carried out."""


class _Writing(tarfile.TarFile):
    """Writes to a pipe as well as to a file."""

    def __init__(self, target: IO[bytes]) -> None:
        self.first_names: dict[tuple[int, int], str] = {}
        pipe: Any = SimpleNamespace(write=target.write, tell=lambda: 0)
        super().__init__(fileobj=pipe, mode="w", copybufsize=_BUFFER_BYTES)


def _walk(top: str, enters: Callable[[str], bool] = lambda _: True) -> Iterator[str]:
    """Yields the paths under `top`, depth first and by name. No link is followed."""
    for entry in sorted(os.scandir(top), key=lambda entry: entry.name):
        yield entry.path
        if entry.is_dir(follow_symlinks=False) and enters(entry.path):
            yield from _walk(entry.path, enters)


def _add(archive: _Writing, path: str, name: str, marks: dict[str, str] | None = None) -> None:
    status = os.lstat(path)
    info = tarfile.TarInfo(name)
    info.mode, info.mtime = status.st_mode & 0o7777, int(status.st_mtime)
    info.uid, info.gid, info.pax_headers = status.st_uid, status.st_gid, marks or {}
    inodes = archive.first_names
    if stat.S_ISDIR(status.st_mode):
        info.type = tarfile.DIRTYPE
    elif stat.S_ISLNK(status.st_mode):
        info.type, info.linkname = tarfile.SYMTYPE, os.readlink(path)
    elif not stat.S_ISREG(status.st_mode):
        return
    elif (
        status.st_nlink > 1 and not marks and inodes.setdefault((status.st_dev, status.st_ino), name) != name
    ):
        info.type, info.linkname = tarfile.LNKTYPE, inodes[status.st_dev, status.st_ino]
    else:
        info.size = status.st_size
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), "rb", buffering=0) as file:
            archive.addfile(info, file)
        return
    archive.addfile(info)


def _included(top: str, ignored: Callable[[str], bool]) -> list[str]:
    """Returns the paths under `top` that are not ignored, and the directories that lead to them."""
    paths = []
    for entry in sorted(os.scandir(top), key=lambda entry: entry.name):
        enters = entry.is_dir(follow_symlinks=False) and entry.path not in _MOUNT_POINTS
        inner = _included(entry.path, ignored) if enters else []
        if inner or not ignored(entry.path):
            paths += [entry.path, *inner]
    return paths


def pack(
    root: str, patterns: list[str], target: IO[bytes], ignores: Callable[[str], bool] = lambda _: False
) -> None:
    """Packs a directory's content, and a file under its own name. Nothing comes from outside `root`.

    `ignores` is asked about paths relative to `root`.
    """
    root = os.path.realpath(root)

    def ignored(path: str) -> bool:
        return os.path.normpath(path) != root and ignores(os.path.relpath(path, root))

    def is_inside(name: str) -> bool:
        return os.path.commonpath([root, os.path.realpath(os.path.join(root, name))]) == root

    def matches(pattern: str) -> list[str]:
        """Matches one component at a time, so that no directory outside the root is ever looked into."""
        found = [""]
        for part in pattern.split("/"):
            found = [
                os.path.join(directory, name)
                for directory in filter(is_inside, found)
                for name in glob.glob(part, root_dir=os.path.join(root, directory), include_hidden=True)
            ]
        return sorted(found)

    def add_match(name: str) -> bool:
        named = os.path.join(root, name)
        if ignored(named) and os.path.islink(named):
            return False
        path = os.path.realpath(named)
        if not is_inside(name):
            raise BuildError(f"{name} is a link that leads out of the build's context")
        if not os.path.isdir(path):
            if not ignored(path):
                _add(archive, path, os.path.basename(name), NAMED_FILE)
            return not ignored(path)
        included = _included(path, ignored)
        for inner in included:
            _add(archive, inner, os.path.relpath(inner, path))
        return bool(included) or not ignored(path)

    with _Writing(target) as archive:
        for pattern in patterns:
            relative = os.path.normpath(f"/{pattern}").lstrip("/") or "."
            found = matches(relative)
            added = [name for name in found if add_match(name)]
            if not added:
                but = " but what the ignore file leaves out" if found else ""
                raise BuildError(f"nothing matches {pattern}{but}")


def _is_named(member: tarfile.TarInfo) -> bool:
    return NAMED_FILE.keys() <= member.pax_headers.keys()


def _extract(archive: tarfile.TarFile, member: tarfile.TarInfo, directory: str) -> None:
    path = os.path.join(directory, member.name)
    # A link to a directory, such as /bin, stays.
    if os.path.lexists(path) and not os.path.isdir(path):
        os.unlink(path)
    archive.extract(member, directory, numeric_owner=True, filter="fully_trusted")


def _unpack(destination: str, owner: str | None, mode: str | None, opens_archives: bool) -> None:
    from guest_agent.accounts import find_account

    account = find_account(owner) if owner else None
    with tarfile.open(UPLOAD) as archive:
        members = archive.getmembers()
        alone = len(members) == 1 and _is_named(members[0])
        for member in members:
            content = archive.extractfile(member) if opens_archives and _is_named(member) else None
            if content and member.size and tarfile.is_tarfile(content):
                with tarfile.open(fileobj=content) as inner:
                    for packed in inner:
                        _extract(inner, packed, destination)
                continue
            directory = destination
            if alone and not destination.endswith("/") and not os.path.isdir(destination):
                directory, member.name = os.path.split(destination)
            if account:
                member.uid, member.gid = account.uid, account.gid
            if mode:
                member.mode = changed_mode(member.mode, mode, member.isdir())
            _make_directory(directory, owner)
            _extract(archive, member, directory)
    if not alone:
        _make_directory(destination, owner)
    os.unlink(UPLOAD)


def _make_directory(path: str, owner: str | None) -> None:
    from guest_agent.accounts import find_account

    if not os.path.isdir(path):
        os.makedirs(path)
        if owner:
            os.chown(path, *find_account(owner)[1:3])


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


def _mount(target: str, is_tmpfs: bool) -> None:
    """Clears a path for a mount's files. What was there is archived, since overlays cannot rename it."""
    target = os.path.realpath(target)
    if target == "/" or any(os.path.commonpath([target, point]) == point for point in _MOUNT_POINTS):
        raise BuildError(f"a mount cannot cover {target}")
    new_parents = [str(parent) for parent in Path(target).parents if not parent.exists()]
    os.makedirs(_COVERED, 0o700, exist_ok=True)
    saved = f"{_COVERED}/{len(os.listdir(_COVERED))}"
    os.mkdir(saved)
    Path(saved, "mount.json").write_text(json.dumps([target, new_parents]))
    with open(f"{saved}/files.tar", "wb") as file, _Writing(file) as archive:
        if os.path.exists(target):
            for path in (target, *(_walk(target) if os.path.isdir(target) else ())):
                _add(archive, path, path.lstrip("/"))
    _remove(target)
    if is_tmpfs:
        os.makedirs(target)
        os.chmod(target, 0o1777)


def _unmount() -> None:
    saved = f"{_COVERED}/{len(os.listdir(_COVERED)) - 1}"
    target, new_parents = json.loads(Path(saved, "mount.json").read_text())
    _remove(target)
    with tarfile.open(f"{saved}/files.tar") as archive:
        archive.extractall("/", numeric_owner=True, filter="fully_trusted")
    shutil.rmtree(saved)
    for directory in (*new_parents, _COVERED):
        # It stays if the command put something there, or another mount is open.
        with suppress(OSError):
            os.rmdir(directory)


def _output() -> IO[bytes]:
    return open(sys.stdout.fileno(), "wb", buffering=_BUFFER_BYTES, closefd=False)


def _pack_here(patterns: list[str]) -> None:
    with _output() as output:
        pack("/", patterns, output)


def _image_paths() -> Iterator[str]:
    paths = _walk("/", lambda directory: directory not in (*_MOUNT_POINTS, *_NOT_THE_IMAGES))
    return (path for path in paths if path not in _NOT_THE_IMAGES)


def _add_paths(archive: _Writing, paths: Iterable[str]) -> None:
    for path in paths:
        # A daemon that a step started may still be at work.
        with suppress(FileNotFoundError):
            _add(archive, path, path.lstrip("/"))


def _export() -> None:
    with _output() as output, _Writing(output) as archive:
        _add_paths(archive, _image_paths())


def _time_of_beginning() -> int:
    with suppress(FileExistsError):
        Path(_BEGAN).touch(exist_ok=False)
    return os.stat(_BEGAN).st_ctime_ns


def _mark_of(path: str, began_ns: int) -> int:
    status, checksum = os.lstat(path), 0
    # Under gVisor, a write through a memory map changes no time.
    if stat.S_ISREG(status.st_mode) and status.st_ctime_ns >= began_ns:
        with open(path, "rb", buffering=0) as file:
            while block := file.read(min(status.st_size, _BUFFER_BYTES)):
                checksum = zlib.crc32(block, checksum)
    times = (status.st_mtime_ns, status.st_ctime_ns)
    return hash((status.st_uid, status.st_gid, status.st_mode, status.st_size, times, checksum))


def _note_files() -> dict[str, int]:
    listing, began_ns = {}, _time_of_beginning()
    for path in _image_paths():
        with suppress(FileNotFoundError):
            listing[path] = _mark_of(path, began_ns)
    Path(_LISTING).write_bytes(marshal.dumps(listing))
    return listing


def _export_layer() -> None:
    """Writes what has changed since the files were last noted."""
    before = marshal.loads(Path(_LISTING).read_bytes())
    now = _note_files()
    with _output() as output, _Writing(output) as archive:
        for path in before.keys() - now.keys():
            info = tarfile.TarInfo(path.lstrip("/"))
            info.pax_headers = _REMOVED
            archive.addfile(info)
        changed = {path for path, mark in now.items() if before.get(path) != mark}
        # A file stays one file only if all its names are in the layer.
        linked = set(filter(None, map(_shared_inode, changed)))
        _add_paths(
            archive, (path for path in now if path in changed or (linked and _shared_inode(path) in linked))
        )


def _shared_inode(path: str) -> tuple[int, int] | None:
    """Identifies a file that has several names."""
    with suppress(FileNotFoundError):
        if stat.S_ISREG((status := os.lstat(path)).st_mode) and status.st_nlink > 1:
            return status.st_dev, status.st_ino
    return None


def _apply_layer() -> None:
    _time_of_beginning()
    with tarfile.open(UPLOAD) as archive:
        for member in archive:
            path = f"/{member.name}"
            if not (member.isdir() and os.path.isdir(path) and not os.path.islink(path)):
                _remove(path)
            if not _REMOVED.keys() <= member.pax_headers.keys():
                archive.extract(member, "/", numeric_owner=True, filter="fully_trusted")
    os.unlink(UPLOAD)


def _run(argv: list[str]) -> None:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        raise BuildError(f"cannot run {argv[0]}: {error.strerror}") from None


_TOOLS: dict[str, Callable[..., object]] = {
    "run": _run,
    "pack": _pack_here,
    "unpack": _unpack,
    "make_directory": _make_directory,
    "mount": _mount,
    "unmount": _unmount,
    "export": _export,
    "note_files": _note_files,
    "export_layer": _export_layer,
    "apply_layer": _apply_layer,
}


def main() -> int:
    """Runs the tool that `ORDER_VARIABLE` names, and returns the exit status."""
    from guest_agent.task import Refusal

    order: list[Any] = json.loads(os.environ.pop(ORDER_VARIABLE))
    try:
        _TOOLS[order[0]](*order[1:])
    except (BuildError, Refusal, OSError, tarfile.TarError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0
