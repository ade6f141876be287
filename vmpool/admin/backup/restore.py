"""Restores a backup into a state directory that holds no user's data. It checks all of it first."""

import json
import os
import shutil
import time
import zipfile
import zlib
from contextlib import closing
from pathlib import Path

from vmpool.admin.backup.archive import IMAGES, INDEX, VERSION, Entry, Index, read_member
from vmpool.daemon.endpoints import locked_state
from vmpool.errors import BadRequest, HostError, host_error
from vmpool.host.files import clone_file, flush_directory, flush_tree
from vmpool.saved.checksums import checksum
from vmpool.service.store import Store
from vmpool.text import printable

_STAGING = "restoring"
_MOVING = "restore-unfinished"
"""It exists while the checked files move into place, so that an interrupted restore can be run again."""
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    KeyError,
    ValueError,
    TypeError,
    NotImplementedError,
    RuntimeError,
)


def restore(source: Path, without_images: bool) -> None:
    """Restores a backup. With `without_images`, it goes on although a save's image cannot be found."""
    try:
        with locked_state() as state_dir:
            if not (state_dir / _MOVING).exists():
                _check_is_unused(state_dir)
            staging = state_dir / _STAGING
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir(0o700)
            try:
                _unpack(source, staging, without_images)
                # This refuses the state of a newer vmpool.
                Store(staging).close()
                flush_tree(staging)
                _move_into_place(staging, state_dir)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise host_error(error, "restore the backup") from None


def _check_is_unused(state_dir: Path) -> None:
    has_data = any(
        any(state_dir.glob(stored)) for stored in ("saved/*", "templates/*.json", "tenants/*/*.json")
    )
    if not has_data and (state_dir / "state.db").exists():
        with closing(Store(state_dir)) as store:
            has_data = bool(store.execute("SELECT 1 FROM tokens UNION SELECT 1 FROM leases"))
    if has_data:
        raise HostError(
            f"{state_dir} has tokens, sandboxes, snapshots, templates or volumes of its own, and nothing "
            "was changed. Move it away, or restore into another directory with VMPOOL_HOME."
        )


def _unpack(source: Path, staging: Path, without_images: bool) -> None:
    with source.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                fields = json.loads(archive.read(INDEX))
                if fields["version"] > VERSION:
                    raise BadRequest(f"{source} was written by a newer vmpool. Upgrade this one.")
                missing = _unpack_entries(
                    archive, Index.model_validate(fields), source.with_name(IMAGES), staging
                )
        except _DAMAGE as error:
            raise BadRequest(
                f"{source} is damaged or incomplete, or is not from `vmpool backup` "
                f"({printable(str(error), 100)}). Nothing was changed."
            ) from None
    if missing and not without_images:
        raise BadRequest(
            f"The backup's saves need {printable(missing[0].source or '')} exactly as it was, and neither "
            f"this host nor {source.with_name(IMAGES)} has that. Nothing was changed. Put the directory "
            f"{IMAGES} from beside the backup there, or add --without-images to restore all else."
        )
    for entry in missing:
        # The daemon takes an entry that exists as whole.
        shutil.rmtree(staging.joinpath(*Path(entry.path).parts[:2]), ignore_errors=True)


def _unpack_entries(archive: zipfile.ZipFile, index: Index, images: Path, staging: Path) -> list[Entry]:
    """Writes and checks every entry, and returns those of cached files that could not be found."""
    missing = []
    # Links come last, so that no other entry is written through one.
    for entry in sorted(index.entries, key=lambda entry: entry.kind == "link"):
        path = staging / entry.path
        if not path.parent.resolve().is_relative_to(staging):
            raise ValueError(f"{entry.path} leads out of the state directory")
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if entry.kind == "link":
            path.symlink_to(entry.target)
            continue
        if entry.kind == "directory":
            path.mkdir(exist_ok=True)
        elif entry.source is None:
            read_member(archive, entry, index.blocks[entry.checksum], path)
            if checksum(path) != entry.checksum:
                raise ValueError(f"{entry.path} has the wrong checksum")
        elif found := _find(entry, [Path(entry.source), images / entry.checksum]):
            clone_file(found, path)
        else:
            missing.append(entry)
            continue
        path.chmod(entry.mode & 0o777)
        os.utime(path, ns=(entry.modified_ns, entry.modified_ns))
    return missing


def _find(entry: Entry, places: list[Path]) -> Path | None:
    alike = (path for path in places if path.is_file() and path.stat().st_size == entry.size)
    return next((path for path in alike if checksum(path) == entry.checksum), None)


def _move_into_place(staging: Path, state_dir: Path) -> None:
    (state_dir / _MOVING).touch()
    if (staging / "audit").exists() and (state_dir / "audit").exists():
        (state_dir / "audit").rename(state_dir / f"audit-before-restore-{time.time_ns()}")
    # The runtimes' own users must be able to reach what is kept.
    for name, mode in (("saved", 0o700), ("kept", 0o711), ("templates", 0o700), ("tenants", 0o700)):
        (state_dir / name).mkdir(mode, exist_ok=True)
        for path in staging.glob(f"{name}/*"):
            if path.is_dir():
                shutil.rmtree(state_dir / name / path.name, ignore_errors=True)
            path.rename(state_dir / name / path.name)
        flush_directory(state_dir / name)
        shutil.rmtree(staging / name, ignore_errors=True)
    for journal in state_dir.glob("state.db-*"):
        journal.unlink()
    for path in staging.iterdir():
        path.rename(state_dir / path.name)
    flush_directory(state_dir)
    (state_dir / _MOVING).unlink()
