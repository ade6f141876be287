"""Stores paused sandboxes and named snapshots. One rename publishes a save, and one removes it."""

import asyncio
import dataclasses
import hashlib
import logging
import os
import shutil
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path

from vmpool.errors import HostError, host_error
from vmpool.host.cpu import cpu_identity
from vmpool.host.files import flush_directory, flush_files
from vmpool.host.tasks import Tasks, in_thread, uncancellable
from vmpool.saved.artifacts import ArtifactRef, ArtifactStore, Damaged
from vmpool.saved.checksums import checksum
from vmpool.saved.lease import Lease
from vmpool.saved.manifest import Manifest
from vmpool.saved.origin import Origin

log = logging.getLogger(__name__)

_TRANSIENT = "transient-"


def paused_key(sandbox_id: str) -> str:
    """Returns the name of a paused sandbox's directory."""
    return f"sandbox-{sandbox_id}"


def snapshot_key(tenant: str, name: str) -> str:
    """Returns the name of a snapshot's directory."""
    return f"snapshot-{hashlib.sha256(tenant.encode()).hexdigest()[:16]}-{name}"


class Saved:
    """Stands for one save: its directory and its manifest."""

    def __init__(self, directory: Path, manifest: Manifest) -> None:
        self.directory = directory
        self.manifest = manifest
        self.users = 0
        """Pools, and starts that are under way."""
        self._verified: list[object] | None = None

    @property
    def parts(self) -> list[ArtifactRef]:
        return list(self.manifest.origin.parts.values())

    @property
    def title(self) -> str:
        """Names it for a message."""
        name = self.manifest.name
        return f"the snapshot `{name}`" if name else f"sandbox {self.manifest.lease.id}"

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps a snapshot from being removed during the block."""
        self.users += 1
        try:
            yield
        finally:
            self.users -= 1

    def verify(self, artifacts: ArtifactStore) -> None:
        """Raises Damaged if a file is missing or changed. Blocks.

        The files are read again only if they were touched since they were last found sound.
        """
        for part in self.parts:
            artifacts.check(part)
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
        """Takes the files as sound, because their checksums were computed just now."""
        self._verified = self._stamps()

    def _stamps(self) -> list[object]:
        paths = (self.directory / name for name in self.manifest.checksums)
        return [path.exists() and (path.stat().st_ino, path.stat().st_ctime_ns) for path in paths]


class SavedStore:
    """Manages `saved/` in the state directory. Iterating gives every save that can be read."""

    def __init__(self, state_dir: Path) -> None:
        self.artifacts = ArtifactStore(state_dir)
        self.paused_bytes = Counter[str]()
        """By tenant."""
        self.snapshots: dict[str, Saved] = {}
        """By key. A host may have very many more paused sandboxes."""
        self.unreadable: dict[str, HostError] = {}
        self._directory = state_dir / "saved"
        self._entries: dict[str, Saved] = {}
        self._staging_count = 0
        self._deletions = Tasks()

    def __iter__(self) -> Iterator[Saved]:
        return iter(list(self._entries.values()))

    def __contains__(self, key: str) -> bool:
        return key in self._entries or key in self.unreadable

    def load(self) -> None:
        """Reads every manifest. Blocks.

        What a crash left half written or half deleted is removed. What cannot be read stays.
        """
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

    def get(self, key: str) -> Saved | None:
        """Returns the save under `key`, if any. Raises HostError if its manifest cannot be read."""
        if key in self.unreadable:
            raise HostError(str(self.unreadable[key]))
        return self._entries.get(key)

    @asynccontextmanager
    async def staging_dir(self, purpose: str = "save the sandbox") -> AsyncIterator[Path]:
        """Gives an empty directory, which is deleted afterwards unless it was published."""
        path = self._transient()
        self._staging_count += 1
        try:
            path.mkdir(0o700)
            yield path
        except OSError as error:
            raise host_error(error, purpose) from None
        finally:
            self._staging_count -= 1
            if path.exists():
                self._delete(path)

    async def write_manifest(self, directory: Path, name: str | None, lease: Lease, origin: Origin) -> Saved:
        """Makes a staging directory's files, and all that they need, safe from a power cut."""

        def write() -> Saved:
            for part in origin.parts.values():
                self.artifacts.keep(part)
            files = sorted(directory.iterdir())
            checksums = {path.name: checksum(path, dig_holes=True) for path in files}
            flush_files(directory)
            stored_bytes = sum(path.stat().st_blocks * 512 for path in files)
            manifest = Manifest(name, time.time(), lease, origin, cpu_identity(), checksums, stored_bytes)
            saved = Saved(directory, manifest)
            saved.manifest.write(directory)
            saved.trust()
            return saved

        return await in_thread(write)

    def publish(self, saved: Saved, key: str) -> None:
        """Puts a save under `key`. `flush` should follow.

        It does not wait, so nothing comes between the caller's last check and this.
        """
        saved.directory = saved.directory.rename(self._directory / key)
        self._add(key, saved)

    async def link_into(self, key: str, directory: Path) -> None:
        """Makes a copy of a save in a new directory. It shares the files, since none is ever rewritten."""
        copy = partial(shutil.copytree, self._directory / key, directory, copy_function=os.link)
        await in_thread(partial(copy, dirs_exist_ok=True))

    async def rename(self, saved: Saved, name: str) -> None:
        """Gives a snapshot another name. After a crash in between, it is still whole under its old key."""
        manifest, key = dataclasses.replace(saved.manifest, name=name), saved.directory.name
        await in_thread(lambda: manifest.write(saved.directory))
        saved.manifest = manifest
        self.publish(saved, snapshot_key(manifest.lease.tenant, name))
        del self._entries[key], self.snapshots[key]

    async def flush(self) -> None:
        """Makes what was published safe from a power cut."""
        await in_thread(lambda: flush_directory(self._directory))

    async def replace_lease(self, saved: Saved, lease: Lease) -> None:
        """Rewrites a save's manifest with another lease."""
        manifest = dataclasses.replace(saved.manifest, lease=lease)
        try:
            await in_thread(lambda: manifest.write(saved.directory))
        except OSError as error:
            raise host_error(error, "change a paused sandbox") from None
        saved.manifest = manifest

    def remove(self, key: str) -> asyncio.Task[None]:
        """Takes a save out at once. The task ends when its space is free."""
        try:
            path = (self._directory / key).rename(self._transient())
        except FileNotFoundError:
            path = self._transient()
        except OSError as error:
            raise host_error(error, "remove a saved sandbox") from None
        if (saved := self._entries.pop(key, None)) and not saved.manifest.name:
            self.paused_bytes -= Counter({saved.manifest.lease.tenant: saved.manifest.stored_bytes})
        self.snapshots.pop(key, None)
        self.unreadable.pop(key, None)
        return self._delete(path)

    def drop_unused_parts(self, in_use: set[str]) -> None:
        """Deletes the copies of programs and images that no save needs and that are not `in_use`."""
        # What an unreadable manifest needs is unknown.
        if not (self._staging_count or self.unreadable):
            needed = in_use | {part.key for saved in self for part in saved.parts}
            for path in self.artifacts.set_aside_unused(needed):
                self._delete(path)

    async def finish_deletions(self) -> None:
        """Waits for the deletions that are under way."""
        await uncancellable(self._deletions.wait())

    def _add(self, key: str, saved: Saved) -> None:
        self._entries[key] = saved
        if saved.manifest.name:
            self.snapshots[key] = saved
        else:
            self.paused_bytes[saved.manifest.lease.tenant] += saved.manifest.stored_bytes

    def _transient(self) -> Path:
        return self._directory / f"{_TRANSIENT}{os.urandom(8).hex()}"

    def _delete(self, path: Path) -> asyncio.Task[None]:
        return self._deletions.start(in_thread(partial(_delete, path)))


def _delete(path: Path) -> None:
    # Otherwise a power cut could bring the old name back, with half its files.
    flush_directory(path.parent)
    shutil.rmtree(path, ignore_errors=True)
