"""Stores the templates and volumes that tenants made. Only the daemon writes here."""

import asyncio
import hashlib
import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from vmpool.errors import HostError
from vmpool.host.files import flush_directory
from vmpool.host.tasks import in_thread, uncancellable
from vmpool.images.store import ImageCache
from vmpool.images.templates import Template

log = logging.getLogger(__name__)

DIRECTORY = "tenants"
RECORD_VERSION = 1
_UNUSED = ".unused"

Kind = Literal["template", "volume"]
Pin = Callable[[Path], Path]
"""Keeps an image from being pruned, and returns it."""


class ImageKey(NamedTuple):
    """Names a tenant's template or volume."""

    tenant: str
    kind: Kind
    name: str


@dataclass(frozen=True)
class TenantImage:
    """Describes a tenant's template or volume. Its fields are the keys of a stored record."""

    tenant: str
    kind: Kind
    name: str
    file: str
    """The name of its EROFS image, which is the same on every node."""
    size: int
    saved_at: float
    settings: dict[str, Any] = field(default_factory=dict)
    """A template's fields, but for its image."""
    min_sizes: dict[str, int] = field(default_factory=dict)
    """The sizes that a template's sandboxes have at least, unless a caller names others."""

    @property
    def key(self) -> ImageKey:
        return ImageKey(self.tenant, self.kind, self.name)

    def as_record(self) -> dict[str, Any]:
        """Returns it as it is stored."""
        return {"version": RECORD_VERSION, **asdict(self)}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "TenantImage":
        """Reads what `as_record` gave."""
        fields = dict(record)
        if fields.pop("version") > RECORD_VERSION:
            raise HostError("A tenant's template or volume was written by a newer vmpool. Upgrade this one.")
        return cls(**fields)


def total_bytes(images: Iterable[TenantImage]) -> int:
    """Adds up images. A file that several templates share counts once."""
    return sum({image.file: image.size for image in images}.values())


class TenantImageStore:
    """Manages `tenants/` in the state directory: for each tenant its records, images and build cache."""

    def __init__(self, state_dir: Path) -> None:
        self.directory = state_dir / DIRECTORY
        self.by_tenant: dict[str, dict[ImageKey, TenantImage]] = {}
        self.pinned = Counter[Path]()
        self._tenant_at: dict[Path, str] = {}
        self._unreadable: list[Path] = []
        self._changing = asyncio.Lock()

    def __iter__(self) -> Iterator[TenantImage]:
        return iter([image for own in self.by_tenant.values() for image in own.values()])

    def load(self) -> None:
        """Reads every record. One that cannot be read stays, and so do its tenant's images. Blocks."""
        for path in self.directory.glob("*/*.json"):
            try:
                self._index(TenantImage.from_record(json.loads(path.read_bytes())))
            except (HostError, ValueError, TypeError, KeyError) as error:
                log.error("Cannot read %s. %s", path, error)
                self._unreadable.append(path)

    def get(self, key: ImageKey) -> TenantImage | None:
        """Returns a record, if its image is on this host."""
        return self.by_tenant.get(key.tenant, {}).get(key)

    def directory_of(self, tenant: str) -> Path:
        """Returns a tenant's directory, which may not exist."""
        return self.directory / hashlib.sha256(tenant.encode()).hexdigest()[:16]

    def cache_of(self, tenant: str) -> ImageCache:
        """Returns a tenant's images. No tenant ever gets a cached step of another's."""
        return ImageCache(self.directory_of(tenant))

    def path_of(self, image: TenantImage) -> Path:
        """Returns the path of a record's EROFS image."""
        return self.cache_of(image.tenant).images / os.path.basename(image.file)

    def template_of(self, image: TenantImage) -> Template:
        """Returns the template that a record describes."""
        return Template(str(self.path_of(image)), **image.settings)

    def files(self) -> set[Path]:
        """Returns all that tenants stored, and nothing that is only cached."""
        records = (self._record_path(image.key) for image in self)
        images = (path for directory in self.directory.glob("*") for path in self._stored_images(directory))
        return {*records, *filter(Path.exists, images), *self._unreadable}

    async def link_into(self, directory: Path) -> None:
        """Fills a directory with a consistent copy of `files`, made of hard links."""

        def link() -> None:
            for path in self.files():
                copy = directory / path.relative_to(self.directory)
                copy.parent.mkdir(0o700, parents=True, exist_ok=True)
                copy.hardlink_to(path)

        async with self._changing:
            await in_thread(link)

    @contextmanager
    def pinning(self) -> Iterator[Pin]:
        """Gives a function that keeps images from being pruned until the block ends."""
        own = Counter[Path]()

        def pin(image: Path) -> Path:
            own[image] += 1
            self.pinned[image] += 1
            return image

        try:
            yield pin
        finally:
            self.pinned -= own

    async def add(self, tenant: str, key: str | None, file: Path, pin: Pin, name: str | None = None) -> Path:
        """Moves a file in among a tenant's images, and pins it. With a `key`, it joins the build cache."""
        cache = self.cache_of(tenant)
        image = pin(cache.images / (name or cache.new_name(file)))
        await in_thread(partial(cache.take, key, file, image))
        return image

    async def save(self, image: TenantImage) -> None:
        """Stores a record, in place of any that has its name. Its image must be pinned."""
        path = self._record_path(image.key)

        def write() -> None:
            with (fresh := path.with_suffix(".new")).open("w") as file:
                json.dump(image.as_record(), file, indent=1)
                file.flush()
                os.fsync(file.fileno())
            fresh.rename(path)
            for directory in (path.parent, self.directory):
                flush_directory(directory)

        async def write_and_index() -> None:
            await in_thread(write)
            self._index(image)

        async with self._changing:
            await uncancellable(write_and_index())

    async def remove(self, image: TenantImage) -> None:
        """Removes a record, unless it has been replaced. Its image stays until `trim`."""
        async with self._changing:
            if self.get(image.key) == image:
                (path := self._record_path(image.key)).unlink(missing_ok=True)
                del self.by_tenant[image.tenant][image.key]
                await in_thread(partial(flush_directory, path.parent))

    async def trim(
        self, in_use: Callable[[], set[Path]], cache_bytes: float, tenant: str | None = None
    ) -> int:
        """Deletes the images that nothing names or uses, and returns how many bytes that was.

        Of each tenant's build cache it keeps the most recently used `cache_bytes`.
        """
        async with self._changing:
            found = await in_thread(partial(self._beyond_cache, cache_bytes, tenant))
            needed = in_use() | self.pinned.keys() if found else set()
            # With no wait since that look, so that no claim or build can have picked one of them.
            doomed = [
                (path.rename(path.with_suffix(_UNUSED)), size) for path, size in found if path not in needed
            ]
            if doomed:
                await in_thread(partial(_delete, [path for path, _ in doomed]))
        return sum(size for _, size in doomed)

    def _beyond_cache(self, cache_bytes: float, tenant: str | None) -> list[tuple[Path, int]]:
        found = []
        for directory in [self.directory_of(tenant)] if tenant else self.directory.glob("*"):
            cache, room = ImageCache(directory), cache_bytes
            used_at, stored = cache.times_of_use(), self._stored_images(directory)
            for path in sorted(set(cache.images.glob("*")) - stored, key=lambda path: -used_at.get(path, 0)):
                size = path.stat().st_size
                if path in used_at and size <= room:
                    room -= size
                else:
                    found.append((path, size))
        return found

    def _stored_images(self, directory: Path) -> set[Path]:
        images = ImageCache(directory).images
        # What an unreadable record needs is unknown.
        if any(record.parent == directory for record in self._unreadable):
            return set(images.glob("*"))
        own = self.by_tenant.get(self._tenant_at.get(directory, ""), {})
        return {images / image.file for image in own.values()}

    def _index(self, image: TenantImage) -> None:
        self._tenant_at[self.directory_of(image.tenant)] = image.tenant
        self.by_tenant.setdefault(image.tenant, {})[image.key] = image

    def _record_path(self, key: ImageKey) -> Path:
        return self.directory_of(key.tenant) / f"{key.kind}-{key.name}.json"


def _delete(images: list[Path]) -> None:
    for image in images:
        image.unlink()
    for directory in {image.parent.parent for image in images}:
        ImageCache(directory).drop_broken_links()
