"""Copies a user's folder into a sandbox, without what Git ignores. The folder is only ever read."""

import asyncio
import os
import posixpath
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vmpool.client import file_calls
from vmpool.client.awaitable import AsyncTransport
from vmpool.client.call import Steps, raw
from vmpool.client.calls import SandboxAddress
from vmpool.client.directories import Copier, names_under
from vmpool.errors import BadRequest, FileError, HostError
from vmpool.text import decoded, printable, size

_LANES = 4
_MAX_NAMED = 5
_HISTORY = re.compile(r"HEAD|config|index|info|logs|objects|packed-refs|refs|reftable|shallow|sharedindex.*")
"""The entries of `.git` that are copied. Others may hold credentials, or paths of this machine."""
_PLAIN_SETTINGS = re.compile(
    r"core\.(repositoryformatversion|filemode|autocrlf|eol|symlinks)"
    r"|extensions\.(objectformat|refstorage)|user\.(name|email)"
)


class Workspace:
    """Stands for the folder that a client's sandbox starts in a copy of."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()

    async def copy_into(self, transport: AsyncTransport, sandbox: dict[str, Any]) -> str:
        """Makes the copy the sandbox's working directory, and returns what the model should know of it."""
        box = SandboxAddress(sandbox["id"])
        notes: list[str] = []
        names, history = await asyncio.to_thread(self._choose, sandbox["disk_mib"] << 20, notes)
        try:
            await transport.send(raw("file.set_workdir", sandbox=box.id, path=(workdir := "/workspace")))
        except FileError:
            # Only the built-in templates have that directory.
            await transport.send(raw("file.set_workdir", sandbox=box.id, path=(workdir := "~/workspace")))
        skipped: list[str] = []
        left = iter([*names, *history])

        async def copy() -> None:
            for name in left:
                await transport.run(self._put(box, workdir, name, skipped))

        lanes = [asyncio.create_task(copy()) for _ in range(_LANES)]
        try:
            await asyncio.gather(*lanes)
        finally:
            for lane in lanes:
                lane.cancel()
        if skipped:
            notes.append(f"{len(skipped)} entries could not be copied: {'; '.join(skipped[:_MAX_NAMED])}.")
        about = f"You start in {workdir}, a copy of the user's folder without what Git ignores."
        return " ".join([about, "Changes reach the user only through export_file.", *notes])

    def _choose(self, disk_bytes: int, notes: list[str]) -> tuple[list[str], list[str]]:
        """Lists the files and the history, within three quarters of the disk. Blocks."""
        try:
            names, history = list(_not_ignored(self.root)), list(_history(self.root))
            needed, more = (
                sum(os.lstat(self.root / name).st_size for name in part) for part in (names, history)
            )
        except OSError as error:
            raise HostError(
                f"Cannot copy the workspace: {printable(str(error.filename))}: {error.strerror}."
            ) from None
        room = disk_bytes * 3 // 4
        if needed > room:
            raise BadRequest(
                f"The workspace has {size(needed)} that Git does not ignore, and the sandbox has room for "
                f"{size(room)}. The user must ignore more of it, or raise the pool's disk_mib."
            )
        if needed + more > room:
            notes.append(f"Its .git is left out, since {size(more)} more would not fit.")
            return names, []
        return names, history

    def _put(self, box: SandboxAddress, workdir: str, name: str, skipped: list[str]) -> Steps[None]:
        def skip(_: str, why: str) -> None:
            skipped.append(f"{printable(name, 100)} ({why})")

        source, destination = self.root / name, posixpath.join(workdir, name)
        try:
            if name == ".git/config":
                yield file_calls.write_file(box, destination, _plain_settings(source))
                return
            if source.is_symlink():
                yield file_calls.make_directory(box, posixpath.dirname(destination))
            yield from Copier(box, on_skip=skip).put_entry(str(source), destination)
        except OSError as error:
            skip(name, error.strerror or "it cannot be read")


def _git(directory: Path, *arguments: str | Path) -> subprocess.CompletedProcess[bytes]:
    # A repository's own settings could otherwise name a program for Git to run.
    argv = ["git", "-c", "core.fsmonitor=", "-c", "safe.directory=*", "--no-optional-locks", *arguments]
    env = {
        name: value
        for name, value in os.environ.items()
        if name not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    }
    return subprocess.run(argv, cwd=directory, env=env, stdin=subprocess.DEVNULL, capture_output=True)


def _not_ignored(directory: Path) -> Iterator[str]:
    """Lists a directory's files as Git sees them, with those of the repositories inside it."""
    listing = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    # 1 means that it is in a repository, which does not ignore all of it.
    if (directory / ".git").exists() or _git(directory, "check-ignore", "--quiet", ".").returncode == 1:
        done = _git(directory, *listing)
    else:
        with tempfile.TemporaryDirectory() as empty:
            _git(directory, "init", "--bare", empty)
            done = _git(directory, f"--git-dir={empty}", "--work-tree=.", *listing)
    if done.returncode:
        raise HostError(f"Git cannot list the workspace: {printable(done.stderr.strip(), 300)}")
    for name in dict.fromkeys(os.fsdecode(done.stdout).split("\0")[:-1]):
        path = directory / name
        # A tracked file may be gone, or lie behind a link that has replaced its directory.
        if not os.path.lexists(path) or path.parent.resolve() != path.parent:
            continue
        yield name.rstrip("/")
        if not path.is_symlink() and (path / ".git").exists():
            yield from (posixpath.join(name, inner) for inner in _not_ignored(path))


def _history(root: Path) -> Iterator[str]:
    """Lists what `git diff` and `git log` need, if the folder is the top of a repository."""
    if (root / ".git").is_symlink() or not (root / ".git").is_dir():
        return
    for name in names_under(str(root / ".git"), lambda path: not _HISTORY.fullmatch(path.partition("/")[0])):
        yield f".git/{name}"


def _plain_settings(config: Path) -> str:
    """Returns a repository's settings without those that may hold a credential, such as a remote's URL."""
    lines = []
    for entry in decoded(_git(config.parent, "config", "--file", config, "--list", "-z").stdout).split("\0"):
        key, _, value = entry.partition("\n")
        if _PLAIN_SETTINGS.fullmatch(key):
            section, _, name = key.partition(".")
            lines.append(f"[{section}]\n\t{name} = {_quoted(value)}\n")
    return "".join(lines)


def _quoted(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return f'"{escaped}"'
