"""Keeps copies of the programs and images that saves need, so that they outlast upgrades and rebuilds."""

import os
import shutil
import stat
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

from vmpool import paths
from vmpool.errors import HostError
from vmpool.host.files import file_identity, flush_directory, flush_tree
from vmpool.images.cache import content_key
from vmpool.images.tools import plain_output, run_confined, run_tool
from vmpool.runtimes.selection import RUNTIMES

_TREE = "-tree"
_unpacking: WeakValueDictionary[Path, threading.Lock] = WeakValueDictionary()
_choosing_a_lock = threading.Lock()


class Damaged(HostError):
    """Says that a file of a save is missing or changed."""

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"{path} is damaged: {problem}. Restore it from a backup; nothing was removed.")


@dataclass(frozen=True)
class ArtifactRef:
    """Identifies a program, a kernel, an image or a tree, as it was when a machine began to use it."""

    key: str
    source: str
    size: int | None
    """None for a tree."""

    @classmethod
    def of(cls, path: Path) -> "ArtifactRef":
        """Identifies the file or tree that is at `path` now."""
        key = content_key([os.fsencode(path), file_identity(path)])
        return cls(key, str(path), path.stat().st_size if path.is_file() else None)


class ArtifactStore:
    """Manages `kept/` in the state directory. Saves that need the same file share one copy."""

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._directory = state_dir / "kept"

    def _path_of(self, part: ArtifactRef) -> Path:
        return self.entry_of(part) / os.path.basename(part.source)

    def entry_of(self, part: ArtifactRef) -> Path:
        """Returns the directory of a part's copy, which may not exist."""
        return self._directory / part.key

    def locate(self, part: ArtifactRef) -> Path:
        """Returns the kept copy's path if there is one, and else the original's."""
        return self._path_of(part) if self._path_of(part).exists() else Path(part.source)

    def check(self, part: ArtifactRef) -> None:
        """Raises Damaged unless the copy exists and has the right size."""
        copy = self._path_of(part)
        if not copy.exists() or part.size not in (None, copy.stat().st_size):
            raise Damaged(copy, "it is missing or has the wrong size")

    def keep(self, part: ArtifactRef) -> None:
        """Copies a part in, unless it is there already. Blocks."""
        source = Path(part.source)
        if self.entry_of(part).exists():
            return
        if not source.exists() or ArtifactRef.of(source) != part:
            raise HostError(
                f"The sandbox cannot be saved: {source} was removed or changed after it started. "
                "Copy its files out instead."
            )
        # Only vmpool's own files are never rewritten in place.
        ours = any(source.is_relative_to(top) for top in (paths.cache_dir(), self._state_dir))
        copy = link_or_copy if ours else shutil.copy2
        with self.adding(part) as partial:
            names = (name for runtime in RUNTIMES.values() for name in runtime.capabilities.companions)
            companions = [source.with_name(name) for name in names]
            for path in (source, *filter(Path.exists, companions)):
                if path.is_dir():
                    shutil.copytree(path, partial / path.name, symlinks=True, copy_function=copy)
                else:
                    copy(str(path), str(partial / path.name))

    def unpacked(self, part: ArtifactRef) -> Path:
        """Returns an EROFS image's files as a tree, which stays as long as the part is needed. Blocks."""
        entry, image = self._directory / (part.key + _TREE), self.locate(part)
        with _choosing_a_lock:
            lock = _unpacking.setdefault(entry, threading.Lock())
        with lock:
            if not entry.exists():
                with self._adding(entry) as partial:
                    partial.chmod(0o700)
                    run_confined(
                        *("fsck.erofs", f"--extract={partial}/files", image),
                        directory=partial,
                        readable=[image],
                        most_file_bytes=image.stat().st_size,
                        remedy="Make the volume again",
                    )
                    plain_output(partial / "files", stat.S_ISDIR)
                    # Many files are flushed far sooner all at once.
                    run_tool("sync", "--file-system", partial)
        return entry / "files"

    def adding(self, part: ArtifactRef) -> AbstractContextManager[Path]:
        """Gives a directory to fill, which then becomes the part's entry. Blocks."""
        return self._adding(self.entry_of(part))

    @contextmanager
    def _adding(self, entry: Path) -> Iterator[Path]:
        self._directory.mkdir(0o711, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", dir=self._directory) as work:
            (partial := Path(work, "entry")).mkdir()
            yield partial
            flush_tree(partial)
            try:
                partial.rename(entry)
            except OSError:
                # Another save kept it meanwhile.
                if not entry.exists():
                    raise
        flush_directory(self._directory)

    def set_aside_unused(self, used: Iterable[str]) -> list[Path]:
        """Renames the entries whose keys are not `used`, and returns them to delete.

        No save may be under way.
        """
        found = set(self._directory.iterdir()) if self._directory.exists() else set()
        unused = found - {self._directory / (key + kind) for key in used for kind in ("", _TREE)}
        return [path.rename(path.with_suffix(".unused")) for path in unused]


def link_or_copy(source: str, target: str) -> None:
    """Makes a hard link, or a copy where the file system allows none."""
    try:
        os.link(os.path.realpath(source), target)
    except OSError:
        shutil.copy2(source, target)
