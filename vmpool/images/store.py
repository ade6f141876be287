"""Keeps images, and a cache that finds one again by its inputs."""

import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vmpool.host.files import flush_directory
from vmpool.images.cache import Progress
from vmpool.images.templates import Templates


class ImageCache:
    """Holds a directory of images. An image is never rewritten, since sandboxes may be running on it."""

    def __init__(self, directory: Path) -> None:
        self.images = directory / "images"
        self._by_inputs = directory / "by-inputs"

    def cached(self, key: str) -> Path | None:
        """Returns the image that was made from these inputs, if it is still there."""
        link = self._by_inputs / key
        if not link.exists():
            return None
        os.utime(link, follow_symlinks=False)
        return self.images / link.readlink().name

    @staticmethod
    def new_name(file: Path) -> str:
        """Returns a name that no image has had, for a file that is to be taken in."""
        return os.urandom(8).hex() + (file.suffix or ".erofs")

    def take(self, key: str | None, file: Path, image: Path | None = None) -> Path:
        """Moves a file in, safe from a power cut, and returns its path. `cached` finds it by `key`."""
        for directory in (self.images.parent.parent, self.images.parent, self.images, self._by_inputs):
            directory.mkdir(0o700, exist_ok=True)
        file.chmod(0o444)
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
        image = file.rename(image or self.images / self.new_name(file))
        flush_directory(self.images)
        if key:
            (link := self._by_inputs / f"{image.name}.new").symlink_to(f"../images/{image.name}")
            link.rename(self._by_inputs / key)
        return image

    def times_of_use(self) -> dict[Path, float]:
        """Returns when each image that has a key was last stored or found."""
        times = {}
        for link in self._by_inputs.glob("*"):
            with suppress(FileNotFoundError):
                times[self.images / link.readlink().name] = link.lstat().st_mtime
        return times

    def drop_broken_links(self) -> None:
        """Forgets the keys of images that were deleted."""
        for link in self._by_inputs.glob("*"):
            if not link.exists():
                link.unlink(missing_ok=True)


def images_of_machines(state_dir: Path) -> set[Path]:
    """Returns the programs and images that machines run on, as their records say."""
    used: set[Path] = set()
    for record in state_dir.glob("machines/*/machine.json"):
        with suppress(FileNotFoundError, KeyError):
            parts = json.loads(record.read_text())["origin"]["parts"]
            used.update(Path(part["source"]) for part in parts.values())
    return used


class ImageStore(ImageCache):
    """Holds the images of the operator's templates. Whoever changes it holds its lock."""

    def __init__(self, state_dir: Path) -> None:
        self.templates = Templates(state_dir)
        super().__init__(self.templates.directory)
        self.scratch = self.templates.directory / "scratch"
        self._state_dir = state_dir

    @contextmanager
    def locked(self, progress: Progress | None) -> Iterator[None]:
        """Holds the store's lock. Without `progress` to tell of a wait, it raises BlockingIOError instead."""
        self.templates.directory.mkdir(0o700, parents=True, exist_ok=True)
        with (self.templates.directory / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if not progress:
                    raise
                progress.say("waiting for another `vmpool template`")
                fcntl.flock(lock, fcntl.LOCK_EX)
            # What an interrupted build left.
            shutil.rmtree(self.scratch, ignore_errors=True)
            for directory in (self.templates.images, self._by_inputs, self.scratch):
                directory.mkdir(exist_ok=True)
            try:
                yield
            finally:
                shutil.rmtree(self.scratch, ignore_errors=True)

    def add(self, key: str, make: Callable[[Path, Path], None]) -> Path:
        """Stores the image that `make(image, scratch)` writes under `key`, and returns its path."""
        with tempfile.TemporaryDirectory(dir=self.scratch) as work:
            make(fresh := Path(work, "image"), Path(work))
            return self.take(key, fresh)

    def prune(self, keep: Iterable[str] = ()) -> int:
        """Removes the images that no template or machine uses, except for the file names in `keep`.

        Saved sandboxes have their own copies.
        """
        used = {Path(self.templates.find(name).image).name for name in self.templates.own_names()} | set(keep)
        used.update(image.name for image in images_of_machines(self._state_dir))
        freed = 0
        for image in self.images.iterdir():
            if image.name not in used:
                freed += image.stat().st_size
                image.unlink()
        self.drop_broken_links()
        return freed
