"""Defines `vmpool cp`, which copies files and whole directories into a sandbox and out of it."""

import errno
import os
import posixpath
import re
from contextlib import closing

import click

from vmpool.cli import common
from vmpool.client import calls, file_calls
from vmpool.client.blocking import Transport
from vmpool.client.directories import Copier
from vmpool.errors import FileError
from vmpool.text import printable

_IN_SANDBOX = re.compile(r"(sb[a-z0-9]+):(.*)", re.DOTALL)


class _Copy:
    """Works out what is copied where, by the rules of `cp -r`."""

    def __init__(self, transport: Transport, sandbox_id: str, user: str | None) -> None:
        self._transport = transport
        self._box = calls.SandboxAddress(sandbox_id)
        self._user = user
        self._copier = Copier(self._box, user, on_skip=_skip)

    def inward(self, source: str, destination: str) -> None:
        name = os.path.basename(source.rstrip("/" + os.sep))
        if (destination.endswith("/") or self._is_directory(destination)) and name not in (".", ".."):
            destination = posixpath.join(destination, name)
        source = os.path.realpath(source, strict=True)
        put = self._copier.put_directory if os.path.isdir(source) else self._copier.put_entry
        self._transport.run(put(source, destination))

    def outward(self, source: str, destination: str) -> None:
        # The name comes from the command line, never from the guest.
        name = posixpath.basename(source.rstrip("/"))
        entry = self._transport.send(file_calls.stat(self._box, source, user=self._user))
        if os.path.isdir(destination) and name not in ("", ".", "..", "~"):
            target = os.path.join(destination, name)
        else:
            target = os.path.realpath(destination)
        if entry.type == "directory" or (entry.type == "symlink" and self._is_directory(source)):
            self._transport.run(self._copier.get_directory(source, target, follow=False))
        else:
            self._transport.run(
                self._copier.get_file(source, target, entry.mode if entry.type == "file" else 0o644)
            )

    def _is_directory(self, path: str) -> bool:
        try:
            self._transport.send(file_calls.stat(self._box, f"{path}/.", user=self._user))
        except FileError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR):
                raise
            return False
        return True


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
        copy = _Copy(transport, side[1], user)
        try:
            if outward:
                copy.outward(side[2] or ".", destination)
            else:
                copy.inward(source, side[2] or ".")
        except OSError as error:
            raise FileError(f"{printable(error.filename or destination)}: {error.strerror}.") from None
