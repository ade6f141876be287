"""Copies whole directories into a sandbox and out of it, as steps that either kind of client can run."""

import os
import posixpath
import stat
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from vmpool.client import file_calls
from vmpool.client.call import Steps
from vmpool.client.calls import GuestPath, SandboxAddress, guest_path
from vmpool.client.results import FileInfo, name_text
from vmpool.errors import BadRequest, HostError
from vmpool.text import printable

HostPath = str | os.PathLike[str]
OnSkip = Callable[[str, str], None]
"""Takes a path that is not copied, and the reason."""

_MAX_DEPTH = 200


def _warn(path: str, why: str) -> None:
    warnings.warn(f"Skipped {printable(path)}: {why}.", stacklevel=1)


def upload_directory(
    box: SandboxAddress,
    source: HostPath,
    destination: GuestPath,
    *,
    exclude: Iterable[str] = (),
    user: str | None = None,
) -> Steps[None]:
    """Copies what is in a local directory into one in the sandbox, which it creates if need be.

    Modes and symbolic links are kept. It warns of what it cannot copy, such as a socket.

    Args:
        source: The local directory.
        destination: The directory in the sandbox. Its other files stay.
        exclude: Patterns to leave out, as in `.gitignore`.
        user: The account to write as, such as `root`.
    """
    if not os.path.isdir(source):
        raise BadRequest(f"Bad source: {printable(os.fspath(source))} is not a directory.")
    yield from Copier(box, user, exclude).put_directory(os.fspath(source), _as_text(destination))


def download_directory(
    box: SandboxAddress,
    source: GuestPath,
    destination: HostPath,
    *,
    exclude: Iterable[str] = (),
    user: str | None = None,
) -> Steps[None]:
    """Copies what is in a directory of the sandbox into a local one, which it creates if need be.

    Nothing is written outside it. It warns of what it leaves out, such as a link that leads out of the copy.

    Args:
        source: The directory in the sandbox.
        destination: The local directory. Files of the same name are replaced, and others stay.
        exclude: Patterns to leave out, as in `.gitignore`.
        user: The account to read as, such as `root`.
    """
    yield from Copier(box, user, exclude).get_directory(_as_text(source), os.fspath(destination))


def _as_text(path: GuestPath) -> str:
    if not isinstance(encoded := guest_path(path), bytes):
        raise BadRequest("Bad path: it must be text or bytes.")
    return name_text(encoded)


class Copier:
    """Copies files between this machine and one sandbox."""

    def __init__(
        self,
        box: SandboxAddress,
        user: str | None = None,
        exclude: Iterable[str] = (),
        on_skip: OnSkip = _warn,
    ) -> None:
        self._box = box
        self._user = user
        self._is_excluded = _matcher([exclude] if isinstance(exclude, str) else list(exclude))
        self._skip = on_skip

    def put_directory(self, source: str, destination: str) -> Steps[None]:
        """Copies a directory's contents into the sandbox."""
        yield file_calls.make_directory(self._box, destination, user=self._user)
        for name in names_under(source, self._is_excluded):
            yield from self.put_entry(os.path.join(source, name), posixpath.join(destination, name))

    def put_entry(self, source: str, destination: str) -> Steps[None]:
        """Copies a file or a link into the sandbox. Of a directory, it copies no entry."""
        mode = os.lstat(source).st_mode
        if stat.S_ISDIR(mode):
            yield file_calls.make_directory(self._box, destination, user=self._user)
        elif stat.S_ISLNK(mode):
            yield file_calls.make_symlink(self._box, destination, os.readlink(source), user=self._user)
        elif stat.S_ISREG(mode):
            with open(source, "rb") as file:
                yield file_calls.write_file(self._box, destination, file, mode=mode & 0o777, user=self._user)
        else:
            self._skip(source, "it is not a regular file")

    def get_directory(self, source: str, destination: str, follow: bool = True) -> Steps[None]:
        """Copies a directory's contents out of the sandbox. Unless `follow`, the destination may be no link.

        Each step opens one name under an open directory, and follows no link. No name can lead outside.
        """
        if sys.platform == "win32":
            raise _not_on_windows()
        entries = yield file_calls.list_files(self._box, source, user=self._user)
        os.makedirs(destination, exist_ok=True)
        yield from self._fill(
            os.path.realpath(destination) if follow else destination, None, source, "", entries
        )

    def _fill(
        self, name: str, parent_fd: int | None, source: str, within: str, entries: list[FileInfo]
    ) -> Steps[None]:
        # Without open directories to work under, a name from the sandbox could lead outside the copy.
        if sys.platform == "win32":
            raise _not_on_windows()
        fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent_fd)
        try:
            for entry in entries:
                yield from self._get_entry(posixpath.join(source, entry.name), fd, entry, within)
        finally:
            os.close(fd)

    def _get_entry(self, source: str, fd: int, entry: FileInfo, within: str) -> Steps[None]:
        if entry.name in ("", ".", "..") or "/" in entry.name or "\0" in entry.name:
            raise BadRequest(
                f"The sandbox offered the impossible name {printable(entry.name, 200)}. Do not trust it."
            )
        depth = within.count("/")
        relative = f"{within}{entry.name}/" if entry.type == "directory" else within + entry.name
        if self._is_excluded(relative):
            return
        if entry.type == "directory":
            if depth >= _MAX_DEPTH:
                raise BadRequest(
                    f"{printable(source, 200)} lies more than {_MAX_DEPTH} directories deep, the limit."
                )
            entries = yield file_calls.list_files(self._box, source, user=self._user)
            with suppress(FileExistsError):
                os.mkdir(entry.name, dir_fd=fd)
            yield from self._fill(entry.name, fd, source, relative, entries)
        elif entry.type == "file":
            yield from self.get_file(source, entry.name, entry.mode, fd)
        elif entry.type != "symlink":
            self._skip(source, "it is not a regular file")
        elif _stays_inside(entry.link_target or "", depth):
            temporary = temporary_name()
            os.symlink(entry.link_target or "", temporary, dir_fd=fd)
            _publish(temporary, entry.name, fd)
        else:
            self._skip(source, "it is a link that leads out of the copy")

    def get_file(self, source: str, name: str, mode: int, fd: int | None = None) -> Steps[None]:
        """Writes `name` under the open directory `fd`. Without one, `name` is a path that the user gave."""
        temporary = os.path.join(os.path.dirname(name), temporary_name())
        created = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o777, dir_fd=fd)
        try:
            with open(created, "wb") as file:
                yield file_calls.download(self._box, source, file, user=self._user)
        except BaseException:
            os.unlink(temporary, dir_fd=fd)
            raise
        _publish(temporary, name, fd)


def names_under(root: str, is_excluded: Callable[[str], bool], directory: str = "") -> Iterator[str]:
    """Lists a local tree by relative paths, with each directory before its entries. It follows no link."""
    with os.scandir(os.path.join(root, directory)) as found:
        entries = sorted((directory + entry.name, entry.is_dir(follow_symlinks=False)) for entry in found)
    for name, is_directory in entries:
        if not is_excluded(f"{name}/" if is_directory else name):
            yield name
            if is_directory:
                yield from names_under(root, is_excluded, f"{name}/")


def _matcher(patterns: list[str]) -> Callable[[str], bool]:
    if not patterns:
        return lambda _: False
    from pathspec import GitIgnoreSpec

    try:
        return GitIgnoreSpec.from_lines(patterns).match_file
    except (TypeError, ValueError) as error:
        raise BadRequest(f"Bad exclude: {error}.") from None


def _not_on_windows() -> HostError:
    return HostError(
        "A directory cannot be copied out on Windows. Pack it with `vmpool exec ID tar`, and copy that file."
    )


def _stays_inside(link_target: str, depth: int) -> bool:
    """Allows `..` only at the start, where it climbs real directories and not what another link leads to."""
    parts = link_target.split("/")
    climbs = parts.count("..")
    return (
        parts[0] != "" and "\0" not in link_target and climbs <= depth and parts[:climbs] == [".."] * climbs
    )


def temporary_name() -> str:
    """Returns a name for a file that is still being written."""
    return f".vmpool-{os.urandom(8).hex()}"


def _publish(temporary: str, name: str, fd: int | None) -> None:
    """Renames a file into place. That replaces a link in the way, where an open would write through it."""
    try:
        os.replace(temporary, name, src_dir_fd=fd, dst_dir_fd=fd)
    except OSError as error:
        os.unlink(temporary, dir_fd=fd)
        raise OSError(error.errno, error.strerror, name) from None
