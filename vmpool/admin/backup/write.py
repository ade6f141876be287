"""Makes a backup of the state directory, whether its daemon runs or not."""

import os
import shutil
import sqlite3
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from vmpool import paths
from vmpool.admin.backup.archive import IMAGES, INDEX, Entry, Index, describe_tree, write_member
from vmpool.audit import chain
from vmpool.client import admin_calls
from vmpool.client.blocking import Transport
from vmpool.daemon.endpoints import StateInUse, locked_state
from vmpool.errors import BadRequest, HostError, host_error
from vmpool.host.files import clone_file, flush_directory, flush_files
from vmpool.images import tenant_images
from vmpool.images.cache import Progress
from vmpool.images.store import ImageStore
from vmpool.saved.artifacts import ArtifactRef, ArtifactStore
from vmpool.saved.checksums import checksum
from vmpool.saved.manifest import Manifest
from vmpool.saved.store import SavedStore, paused_key
from vmpool.service.store import Store

_Found = Iterator[tuple[Entry, Path]]


@dataclass
class Outcome:
    """Says what a backup wrote beside itself, and what it lacks."""

    images: Path | None = None
    left_out: dict[str, str] = field(default_factory=dict)
    """For each sandbox that could not be saved, the reason."""


def back_up(target: Path, with_images: bool, progress: Progress) -> Outcome:
    """Writes a backup, whole or not at all.

    With `with_images`, the runtimes and built-in images that its saves need go into a directory beside it.
    """
    state_dir, outcome = Path(paths.state_dir()), Outcome()
    if not (state_dir / "state.db").exists():
        raise HostError(f"{state_dir} holds nothing to back up. For the system's daemon, use sudo.")
    if target.is_dir() or not target.parent.is_dir():
        raise BadRequest(f"Cannot write {target}. Name a file in a directory that exists.")
    try:
        with ExitStack() as stack:
            stack.enter_context(ImageStore(state_dir).locked(progress))
            saves, tenants_home = _steady_saves(stack, state_dir, outcome)
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(".partial", dir=target.parent)))
            found = [
                *_templates(state_dir),
                *_tenants_images(tenants_home),
                *_saves(state_dir, saves),
                *_audit_log(state_dir, scratch),
                *(item for key in state_dir.glob("authority-*.pem") for item in describe_tree(key, key.name)),
                *_database(state_dir, scratch),
            ]
            _write_archive(found, scratch / "backup")
            if with_images and (cached := [item for item in found if item[0].source]):
                outcome.images = _keep_images(cached, target.with_name(IMAGES), scratch)
            (scratch / "backup").rename(target)
            flush_directory(target.parent)
    except OSError as error:
        raise host_error(error, "make the backup") from None
    return outcome


def _steady_saves(stack: ExitStack, state_dir: Path, outcome: Outcome) -> tuple[list[Path], Path]:
    """Returns a directory for each sandbox and snapshot, and the one that holds `tenants/`.

    None of them changes until `stack` is closed.
    """
    try:
        stack.enter_context(locked_state())
    except StateInUse:
        transport = stack.enter_context(closing(Transport(f"unix://{paths.state_socket()}")))
        staged = transport.send(admin_calls.stage_backup())
        outcome.left_out = staged["left_out"]
        directory = Path(staged["directory"])
        return sorted(set(directory.iterdir()) - {directory / tenant_images.DIRECTORY}), directory
    saved = SavedStore(state_dir)
    saved.load()
    with closing(Store(state_dir)) as store:
        running = [lease.id for lease in store.leases() if not (lease.once or paused_key(lease.id) in saved)]
    outcome.left_out = dict.fromkeys(running, "It was running when its daemon ended. Start the daemon first.")
    return sorted((state_dir / "saved").iterdir()), state_dir


def _templates(state_dir: Path) -> _Found:
    templates = ImageStore(state_dir).templates
    images = set()
    for name in templates.own_names():
        # A damaged record is kept as it is.
        with suppress(HostError):
            images.add(Path(templates.find(name).image))
    for path in (*templates.directory.glob("*.json"), *templates.directory.glob("*.removed"), *images):
        yield from describe_tree(path, str(path.relative_to(state_dir)))


def _tenants_images(home: Path) -> _Found:
    store = tenant_images.TenantImageStore(home)
    store.load()
    for path in sorted(store.files()):
        yield from describe_tree(path, str(path.relative_to(home)))


def _saves(state_dir: Path, saves: list[Path]) -> _Found:
    parts: dict[str, ArtifactRef] = {}
    for directory in saves:
        yield from describe_tree(directory, f"saved/{directory.name}")
        with suppress(HostError):
            parts |= {part.key: part for part in Manifest.read(directory).origin.parts.values()}
    for part in parts.values():
        top, origin = ArtifactStore(state_dir).entry_of(part), Path(part.source).parent
        if not top.exists():
            continue
        for entry, path in describe_tree(top, f"kept/{part.key}"):
            # What the operator or a tenant made can be found nowhere else, and goes into the backup.
            if entry.kind == "file" and origin.name != ImageStore(state_dir).images.name:
                entry.source = str(origin / path.relative_to(top))
            yield entry, path


def _audit_log(state_dir: Path, scratch: Path) -> _Found:
    """Copies the log first, since its last file grows and its oldest may be removed."""
    if not (state_dir / "audit").exists():
        return
    (copy := scratch / "audit").mkdir(0o700)
    for file in (*chain.files_in(state_dir / "audit"), *state_dir.glob("audit/*.pem")):
        with suppress(FileNotFoundError):
            shutil.copy2(file, copy)
    for last in chain.files_in(copy)[-1:]:
        # A record may have been on its way.
        os.truncate(last, last.read_bytes().rfind(b"\n") + 1)
    yield from describe_tree(copy, "audit")


def _database(state_dir: Path, scratch: Path) -> _Found:
    copy = scratch / "state.db"
    copy.touch(0o600)
    try:
        with closing(sqlite3.connect(state_dir / "state.db")) as live, closing(sqlite3.connect(copy)) as db:
            live.backup(db)
            # The machines are not in the backup, and their sandboxes are there as saves.
            db.executescript("DELETE FROM leases; PRAGMA journal_mode=DELETE")
    except sqlite3.Error as error:
        raise HostError(f"Cannot copy {state_dir / 'state.db'}: {error}.") from None
    yield from describe_tree(copy, "state.db")


def _write_archive(found: list[tuple[Entry, Path]], target: Path) -> None:
    index = Index(entries=[entry for entry, _ in found])
    target.touch(0o600)
    with target.open("wb") as file:
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for entry, path in found:
                if entry.kind == "file" and not entry.source and entry.checksum not in index.blocks:
                    index.blocks[entry.checksum] = write_member(archive, entry.checksum, path)
            archive.writestr(INDEX, index.model_dump_json())
        file.flush()
        os.fsync(file.fileno())


def _keep_images(cached: list[tuple[Entry, Path]], directory: Path, scratch: Path) -> Path:
    """Adds the files that the directory lacks. Later backups into the same place thus share them."""
    directory.mkdir(0o700, exist_ok=True)
    for entry, path in cached:
        kept = directory / entry.checksum
        if not (kept.exists() and checksum(kept) == entry.checksum):
            clone_file(path, scratch / "image")
            (scratch / "image").rename(kept)
    flush_files(directory)
    flush_directory(directory)
    return directory
