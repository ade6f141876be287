"""The directory of saved machines. A rename puts one on the shelf, and a rename takes it off."""

import asyncio
import dataclasses
import hashlib
import logging
import os
import shutil
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

from vmpool.errors import HostError, host_error
from vmpool.host.cpu import cpu_identity
from vmpool.host.files import flush_directory, flush_files
from vmpool.host.tasks import Tasks, in_thread, to_the_end
from vmpool.saved.checksums import checksum
from vmpool.saved.kept import Kept, Part
from vmpool.saved.manifest import Damaged, Manifest

log = logging.getLogger(__name__)

_TRANSIENT = "transient-"


def paused_key(sandbox_id: str) -> str:
    return f"sandbox-{sandbox_id}"


def snapshot_key(tenant: str, name: str) -> str:
    return f"snapshot-{hashlib.sha256(tenant.encode()).hexdigest()[:16]}-{name}"


class Saved:
    def __init__(self, directory: Path, manifest: Manifest) -> None:
        self.directory = directory
        self.manifest = manifest
        self.users = 0
        """Pools, and starts that are under way."""
        self._verified: list[object] | None = None

    @property
    def parts(self) -> list[Part]:
        return [Part(**fields) for fields in self.manifest.origin["parts"].values()]

    def verify(self, kept: Kept) -> None:
        """Blocks. The files are read again only if they were touched since they were last found sound."""
        for part in self.parts:
            kept.check(part)
        if (stamps := self._stamps()) != self._verified:
            for name, expected in self.manifest.checksums.items():
                try:
                    actual = checksum(self.directory / name)
                except OSError as error:
                    raise Damaged(self.directory / name, f"it cannot be read ({error.strerror})") from None
                if actual != expected:
                    raise Damaged(self.directory / name, "its checksum is wrong")
            self._verified = stamps

    def trust(self) -> None:
        self._verified = self._stamps()

    def _stamps(self) -> list[object]:
        paths = (self.directory / name for name in self.manifest.checksums)
        return [path.exists() and (path.stat().st_ino, path.stat().st_ctime_ns) for path in paths]


class Catalog:
    """The snapshots of other nodes. This one is a single host's, which knows of none."""

    def listed(self) -> Mapping[str, Saved]:
        """By key. They have no files here."""
        return {}

    def is_withdrawn(self, saved: Saved) -> bool:
        return False

    async def catch_up(self) -> None:
        pass

    async def fetch(self, key: str) -> None:
        """Puts it on the shelf, if there is one."""

    async def announce(self, saved: Saved) -> bool:
        """False if another node took the name first."""
        return True

    async def withdraw(self, saved: Saved) -> None:
        pass


class Shelf:
    def __init__(self, state_dir: Path) -> None:
        self.kept = Kept(state_dir)
        self.catalog = Catalog()
        self.paused_bytes = Counter[str]()
        """By tenant."""
        self.unreadable: dict[str, HostError] = {}
        self._directory = state_dir / "saved"
        self._entries: dict[str, Saved] = {}
        self._drafts = 0
        self._deletions = Tasks()

    def __iter__(self) -> Iterator[Saved]:
        return iter(list(self._entries.values()))

    def __contains__(self, key: str) -> bool:
        return key in self._entries or key in self.unreadable

    def load(self) -> None:
        """Blocks. What a crash left half written or half deleted goes; what cannot be read stays."""
        self._directory.mkdir(0o700, exist_ok=True)
        for path in self._directory.iterdir():
            if path.name.startswith(_TRANSIENT):
                shutil.rmtree(path)
                continue
            try:
                self._add(path.name, Saved(path, Manifest.read(path)))
            except HostError as error:
                log.error("%s", error)
                self.unreadable[path.name] = error

    def paused(self, sandbox_id: str) -> Saved | None:
        """None also if its manifest is unreadable."""
        key = paused_key(sandbox_id)
        return None if key in self.unreadable else self.get(key)

    def get(self, key: str) -> Saved | None:
        if key in self.unreadable:
            raise HostError(str(self.unreadable[key]))
        return self._entries.get(key)

    def snapshots(self) -> dict[str, Saved]:
        """By key, with those of other nodes."""
        own = (saved for saved in self if saved.manifest.name and not self.catalog.is_withdrawn(saved))
        return {**self.catalog.listed(), **{saved.directory.name: saved for saved in own}}

    async def obtain(self, key: str) -> Saved | None:
        """As `get`, and brings a snapshot over from another node if need be."""
        await self.catalog.fetch(key)
        return self.get(key)

    def stored_bytes(self, tenant: str) -> int:
        manifests = (saved.manifest for saved in self.snapshots().values())
        in_snapshots = sum(each.stored_bytes for each in manifests if each.lease["tenant"] == tenant)
        return in_snapshots + self.paused_bytes[tenant]

    @asynccontextmanager
    async def draft(self) -> AsyncIterator[Path]:
        """An empty directory, which is deleted afterwards unless it was published."""
        path = self._transient()
        self._drafts += 1
        try:
            path.mkdir(0o700)
            yield path
        except OSError as error:
            raise host_error(error, "save the sandbox") from None
        finally:
            self._drafts -= 1
            if path.exists():
                self._delete(path)

    async def seal(
        self, draft: Path, name: str | None, lease: dict[str, Any], origin: dict[str, Any]
    ) -> Saved:
        """Makes the draft's files, and all that they need, safe from a power cut."""

        def write() -> Saved:
            for fields in origin["parts"].values():
                self.kept.keep(Part(**fields))
            files = sorted(draft.iterdir())
            checksums = {path.name: checksum(path, dig_holes=True) for path in files}
            flush_files(draft)
            stored_bytes = sum(path.stat().st_blocks * 512 for path in files)
            saved = Saved(
                draft, Manifest(name, time.time(), lease, origin, cpu_identity(), checksums, stored_bytes)
            )
            saved.manifest.write(draft)
            saved.trust()
            return saved

        return await in_thread(write)

    def publish(self, saved: Saved, key: str) -> None:
        """Does not wait, so nothing comes between the caller's last check and this. `flush` should follow."""
        saved.directory = saved.directory.rename(self._directory / key)
        self._add(key, saved)

    async def rename(self, saved: Saved, name: str) -> None:
        """If a crash comes between the two steps, the snapshot is still whole under its old key."""
        manifest, key = dataclasses.replace(saved.manifest, name=name), saved.directory.name
        await in_thread(lambda: manifest.write(saved.directory))
        saved.manifest = manifest
        self.publish(saved, snapshot_key(manifest.lease["tenant"], name))
        del self._entries[key]

    async def flush(self) -> None:
        await in_thread(lambda: flush_directory(self._directory))

    async def amend(self, saved: Saved, lease: dict[str, Any]) -> None:
        manifest = dataclasses.replace(saved.manifest, lease=lease)
        try:
            await in_thread(lambda: manifest.write(saved.directory))
        except OSError as error:
            raise host_error(error, "change a paused sandbox") from None
        saved.manifest = manifest

    def remove(self, key: str) -> asyncio.Task[None]:
        """It is off the shelf at once. The task ends when its space is free."""
        try:
            path = (self._directory / key).rename(self._transient())
        except FileNotFoundError:
            path = self._transient()
        except OSError as error:
            raise host_error(error, "remove a saved sandbox") from None
        if (saved := self._entries.pop(key, None)) and not saved.manifest.name:
            self.paused_bytes -= Counter({saved.manifest.lease["tenant"]: saved.manifest.stored_bytes})
        self.unreadable.pop(key, None)
        return self._delete(path)

    def drop_unused_parts(self, in_use: set[str]) -> None:
        # What an unreadable manifest needs is unknown.
        if not (self._drafts or self.unreadable):
            for path in self.kept.set_aside_unused(
                in_use | {part.key for saved in self for part in saved.parts}
            ):
                self._delete(path)

    async def close(self) -> None:
        await to_the_end(self._deletions.wait())

    def _add(self, key: str, saved: Saved) -> None:
        self._entries[key] = saved
        if not saved.manifest.name:
            self.paused_bytes[saved.manifest.lease["tenant"]] += saved.manifest.stored_bytes

    def _transient(self) -> Path:
        return self._directory / f"{_TRANSIENT}{os.urandom(8).hex()}"

    def _delete(self, path: Path) -> asyncio.Task[None]:
        return self._deletions.start(in_thread(partial(_delete, path)))


def _delete(path: Path) -> None:
    # Otherwise a power cut could bring the old name back, with half its files.
    flush_directory(path.parent)
    shutil.rmtree(path, ignore_errors=True)
