"""Keeps a directory of build results, each named for a hash of its inputs."""

import fcntl
import hashlib
import os
import platform
import shutil
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from vmpool import paths
from vmpool.errors import HostError, disk_full
from vmpool.host.files import flush_files
from vmpool.text import size

_PACKAGE = Path(__file__).parent.parent


class Progress(Protocol):
    """Tells the user how a long piece of work goes."""

    def say(self, line: str) -> None:
        """Reports a step."""

    def tick(self, detail: str) -> None:
        """Reports how far the step is. It is called often."""


def recipe_dir(name: str) -> Path:
    """Finds a directory such as `rootfs`: beside the package in a checkout, and inside it in a wheel."""
    installed = _PACKAGE / "data" / name
    return installed if installed.exists() else _PACKAGE.parent / name


def content_key(parts: Iterable[str | bytes]) -> str:
    """Returns a short hash of the parts and the host's architecture."""
    digest = hashlib.sha256(platform.machine().encode())
    for part in parts:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()[:16]


@dataclass(frozen=True)
class Artifact:
    """Names one entry of the cache. It either exists whole or does not exist.

    A rebuild is a new generation beside the old one, which running machines may still be using.
    """

    name: str
    key: str
    title: str
    needs_mib: int = 0

    @property
    def generations(self) -> list[Path]:
        """Lists its builds, oldest first."""
        return sorted(Path(paths.cache_dir()).glob(f"{self.name}-{self.key}*"))

    @property
    def path(self) -> Path:
        return max(self.generations, default=Path(paths.cache_dir(), f"{self.name}-{self.key}"))

    def outdate(self) -> None:
        """Makes the next `ensure` build it again. Until that succeeds, the old one serves."""
        if self.path.exists():
            self._outdated.touch()

    @property
    def _outdated(self) -> Path:
        return Path(paths.cache_dir(), f".{self.name}-{self.key}.outdated")

    @property
    def _is_wanted(self) -> bool:
        return self._outdated.exists() or not self.path.exists()

    def require(self) -> Path:
        """Returns the latest build's path, or raises if there is none."""
        if not self.path.exists():
            raise HostError(f"The {self.title} is not in {self.path.parent} yet. Run `vmpool setup` as root.")
        return self.path

    def ensure(self, progress: Progress, build: Callable[[Path, Path], None]) -> Path:
        """Calls `build(output, scratch)` unless the entry exists and is not outdated."""
        if self._is_wanted:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with (self.path.parent / f".{self.name}.lock").open("w") as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    progress.say(f"{self.title}: waiting for another `vmpool setup`")
                    fcntl.flock(lock, fcntl.LOCK_EX)
                if self._is_wanted:
                    self._build(progress, build)
                    return self.path
        progress.say(f"{self.title}: cached")
        return self.path

    def _build(self, progress: Progress, build: Callable[[Path, Path], None]) -> None:
        # Private, since a Debian tree holds setuid programs. An interrupted build's is reclaimed here.
        work = self.path.parent / f".{self.name}.partial"
        shutil.rmtree(work, ignore_errors=True)
        free = shutil.disk_usage(work.parent).free
        if free < self.needs_mib << 20:
            detail = f" ({work.parent} has {size(free)} free and needs {size(self.needs_mib << 20)})"
            raise disk_full(f"Cannot build the {self.title}", detail)
        progress.say(f"{self.title}: building")
        umask = os.umask(0o022)
        try:
            work.mkdir(0o700)
            output, scratch = work / "output", work / "scratch"
            output.mkdir()
            scratch.mkdir()
            build(output, scratch)
            flush_files(output)
            os.utime(output)
            generation = f".{time.time_ns()}" if self.path.exists() else ""
            output.rename(work.with_name(f"{self.name}-{self.key}{generation}"))
            self._outdated.unlink(missing_ok=True)
        finally:
            os.umask(umask)
            shutil.rmtree(work, ignore_errors=True)
