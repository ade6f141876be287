"""Defines `vmpool cp`, which copies files and whole directories into a sandbox and out of it."""

import errno
import os
import posixpath
import re
import stat
import sys
from contextlib import closing, suppress

import click

from vmpool.cli import common
from vmpool.client import calls, file_calls
from vmpool.client.blocking import Transport
from vmpool.client.results import FileInfo
from vmpool.errors import BadRequest, FileError, HostError
from vmpool.text import printable

_IN_SANDBOX = re.compile(r"(sb[a-z0-9]+):(.*)", re.DOTALL)
_MAX_DEPTH = 200


def _stays_inside(link_target: str, depth: int) -> bool:
    """Allows `..` only at the start, where it climbs real directories and not what another link leads to."""
    parts = link_target.split("/")
    climbs = parts.count("..")
    return (
        parts[0] != "" and "\0" not in link_target and climbs <= depth and parts[:climbs] == [".."] * climbs
    )


class Copier:
    """Copies files between this machine and one sandbox."""

    def __init__(self, transport: Transport, sandbox_id: str, user: str | None) -> None:
        self._send = transport.send
        self._box = calls.SandboxAddress(sandbox_id)
        self._user = user

    def copy_in(self, source: str, destination: str) -> None:
        """Copies a file or a directory into the sandbox."""
        name = os.path.basename(source.rstrip("/" + os.sep))
        if (destination.endswith("/") or self._is_directory(destination)) and name not in (".", ".."):
            destination = posixpath.join(destination, name)
        self._put(os.path.realpath(source, strict=True), destination)

    def copy_out(self, source: str, destination: str) -> None:
        """Copies a file or a directory out of the sandbox.

        Each step opens one name under an open directory, and follows no link. No name can lead outside.
        """
        # The name comes from the command line, never from the guest.
        name = posixpath.basename(source.rstrip("/"))
        entry = self._send(file_calls.stat(self._box, source, user=self._user))
        is_directory = entry.type == "directory" or (entry.type == "symlink" and self._is_directory(source))
        if os.path.isdir(destination) and name not in ("", ".", "..", "~"):
            parent = destination
        else:
            parent, name = os.path.split(os.path.realpath(destination))
        mode = entry.mode if entry.type == "file" else 0o644
        if not is_directory:
            self._get_file(source, None, os.path.join(parent, name), mode)
            return
        parent_fd = _open_directory(os.path.realpath(parent))
        try:
            self._get_directory(source, parent_fd, name or ".", depth=0)
        finally:
            os.close(parent_fd)

    def _is_directory(self, path: str) -> bool:
        try:
            self._send(file_calls.stat(self._box, f"{path}/.", user=self._user))
        except FileError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR):
                raise
            return False
        return True

    def _put(self, source: str, destination: str) -> None:
        mode = os.lstat(source).st_mode
        if stat.S_ISDIR(mode):
            self._send(file_calls.make_directory(self._box, destination, user=self._user))
            for name in sorted(os.listdir(source)):
                self._put(os.path.join(source, name), posixpath.join(destination, name))
        elif stat.S_ISLNK(mode):
            self._send(file_calls.make_symlink(self._box, destination, os.readlink(source), user=self._user))
        elif stat.S_ISREG(mode):
            with open(source, "rb") as file:
                self._send(
                    file_calls.write_file(self._box, destination, file, mode=mode & 0o777, user=self._user)
                )
        else:
            _skip(source, "it is not a regular file")

    def _get_directory(self, source: str, parent_fd: int, name: str, depth: int) -> None:
        if depth > _MAX_DEPTH:
            raise BadRequest(
                f"{printable(source, 200)} lies more than {_MAX_DEPTH} directories deep, the limit."
            )
        entries = self._send(file_calls.list_files(self._box, source, user=self._user))
        with suppress(FileExistsError):
            os.mkdir(name, dir_fd=parent_fd)
        fd = _open_directory(name, parent_fd)
        try:
            for entry in entries:
                self._get_entry(posixpath.join(source, entry.name), fd, entry, depth)
        finally:
            os.close(fd)

    def _get_entry(self, source: str, fd: int, entry: FileInfo, depth: int) -> None:
        if entry.name in ("", ".", "..") or "/" in entry.name or "\0" in entry.name:
            raise BadRequest(
                f"The sandbox offered the impossible name {printable(entry.name, 200)}. Do not trust it."
            )
        if entry.type == "directory":
            self._get_directory(source, fd, entry.name, depth + 1)
        elif entry.type == "file":
            self._get_file(source, fd, entry.name, entry.mode)
        elif entry.type != "symlink":
            _skip(source, "it is not a regular file")
        elif _stays_inside(entry.link_target or "", depth):
            temporary = _temporary_name()
            os.symlink(entry.link_target or "", temporary, dir_fd=fd)
            _publish(temporary, entry.name, fd)
        else:
            _skip(source, "it is a link that leads out of the copy")

    def _get_file(self, source: str, fd: int | None, name: str, mode: int) -> None:
        """Writes `name` under the open directory `fd`. Without one, `name` is a path that the user gave."""
        temporary = os.path.join(os.path.dirname(name), _temporary_name())
        created = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o777, dir_fd=fd)
        try:
            with open(created, "wb") as file:
                self._send(file_calls.download(self._box, source, file, user=self._user))
        except BaseException:
            os.unlink(temporary, dir_fd=fd)
            raise
        _publish(temporary, name, fd)


def _open_directory(name: str, parent_fd: int | None = None) -> int:
    # Without open directories to work under, a name from the sandbox could lead outside the copy.
    if sys.platform == "win32":
        raise HostError(
            "A directory cannot be copied out on Windows. "
            "Pack it with `vmpool exec ID tar`, and copy that file."
        )
    return os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent_fd)


def _temporary_name() -> str:
    return f".vmpool-{os.urandom(8).hex()}"


def _publish(temporary: str, name: str, fd: int | None) -> None:
    """Renames a file into place. That replaces a link in the way, where an open would write through it."""
    try:
        os.replace(temporary, name, src_dir_fd=fd, dst_dir_fd=fd)
    except OSError as error:
        os.unlink(temporary, dir_fd=fd)
        raise OSError(error.errno, error.strerror, name) from None


def _skip(path: str, why: str) -> None:
    common.complain(f"vmpool: skipped {printable(path)}: {why}")


@click.command()
@common.user_option
@click.argument("source")
@click.argument("destination")
def cp(source: str, destination: str, user: str | None) -> None:
    """Copy a file or a directory. Write the side in the sandbox as ID:PATH."""
    outward, inward = _IN_SANDBOX.fullmatch(source), _IN_SANDBOX.fullmatch(destination)
    side = outward or inward
    if not side or (outward and inward):
        raise click.UsageError("Write exactly one of SOURCE and DESTINATION as ID:PATH.")
    with closing(Transport(may_start=True)) as transport:
        copier = Copier(transport, side[1], user)
        try:
            if outward:
                copier.copy_out(side[2] or ".", destination)
            else:
                copier.copy_in(source, side[2] or ".")
        except OSError as error:
            raise FileError(f"{printable(error.filename or destination)}: {error.strerror}.") from None
