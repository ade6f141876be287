"""Keeps the images of the operator's templates, and a cache that finds one again by its inputs."""

import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vmpool.host.files import clone_file, flush_directory
from vmpool.images.cache import Progress
from vmpool.images.templates import Templates


class ImageStore:
    """Adds, finds and prunes images. An image is never rewritten, since sandboxes may be running on it."""

    def __init__(self, state_dir: Path) -> None:
        self.templates = Templates(state_dir)
        self.scratch = self.templates.directory / "scratch"
        self._machines = state_dir / "machines"
        self._by_inputs = self.templates.directory / "by-inputs"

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

    def cached(self, key: str) -> Path | None:
        """Returns the image that was made from these inputs, if it is still there."""
        link = self._by_inputs / key
        return self.templates.images / link.readlink().name if link.exists() else None

    def add(self, key: str, make: Callable[[Path, Path], None]) -> Path:
        """Stores the image that `make(image, scratch)` writes under `key`, and returns its path."""
        with tempfile.TemporaryDirectory(dir=self.scratch) as work:
            make(fresh := Path(work, "image"), Path(work))
            fresh.chmod(0o444)
            with fresh.open("rb") as file:
                os.fsync(file.fileno())
            image = fresh.rename(self.templates.images / f"{os.urandom(8).hex()}.erofs")
        flush_directory(self.templates.images)
        (self._by_inputs / key).unlink(missing_ok=True)
        (self._by_inputs / key).symlink_to(f"../images/{image.name}")
        return image

    def own_copy(self, image: Path) -> Path:
        """Returns the image, or its copy in this store.

        A built-in template's image goes with the cache, and a template that is based on it must not.
        """
        if image.parent == self.templates.images:
            return image
        return self.cached(image.parent.name) or self.add(
            image.parent.name, lambda fresh, _: clone_file(image, fresh)
        )

    def prune(self, keep: Iterable[str] = ()) -> int:
        """Removes the images that no template or machine uses, except for the file names in `keep`.

        Saved sandboxes have their own copies.
        """
        used = {Path(self.templates.find(name).image).name for name in self.templates.own_names()} | set(keep)
        for record in self._machines.glob("*/machine.json"):
            with suppress(FileNotFoundError, KeyError):
                used.add(
                    os.path.basename(json.loads(record.read_text())["origin"]["parts"]["template"]["source"])
                )
        freed = 0
        for image in self.templates.images.iterdir():
            if image.name not in used:
                freed += image.stat().st_size
                image.unlink()
        for link in self._by_inputs.iterdir():
            if not link.exists():
                link.unlink()
        return freed
