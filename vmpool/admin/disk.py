"""Accounts for the space that the state directory takes, and frees its caches while no daemon runs."""

import asyncio
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from vmpool.errors import HostError
from vmpool.host.disk_usage import Inode, disk_usage
from vmpool.images.cache import Progress
from vmpool.images.store import ImageStore, images_of_machines
from vmpool.images.templates import Templates
from vmpool.images.tenant_images import TenantImageStore
from vmpool.pool import variant_snapshots


@dataclass(frozen=True)
class Usage:
    """This is the space that one kind of file takes."""

    kind: str
    count: int | None
    bytes: int
    is_cache: bool
    """Whether `vmpool prune` deletes those that are not in use."""


def measure(state_dir: Path) -> list[Usage]:
    """Returns the usage by kind, which adds up to all of the directory.

    A file with several names counts for the first kind that has it, so caches come after what they share.
    """
    state_dir = state_dir.resolve()
    counted: set[Inode] = set()
    templates = Templates(state_dir)

    def usage(kind: str, paths: Iterable[Path], counts: bool = True, is_cache: bool = False) -> Usage:
        paths = list(paths)
        total = sum(disk_usage(path, counted) for path in paths)
        return Usage(kind, len(paths) if counts else None, total, is_cache)

    images = []
    for name in templates.own_names():
        with suppress(HostError):
            images.append(Path(templates.find(name).image))
    tenants = TenantImageStore(state_dir)
    tenants.load()
    volumes = {tenants.path_of(image) for image in tenants if image.kind == "volume"}
    of_tenants = {tenants.path_of(image) for image in tenants} - volumes
    all_images = {*templates.images.glob("*"), *tenants.directory.glob("*/images/*")}
    return [
        usage("paused sandboxes", state_dir.glob("saved/sandbox-*")),
        usage("snapshots", state_dir.glob("saved/snapshot-*")),
        usage("templates", images),
        usage("tenants' templates", of_tenants),
        usage("volumes", volumes),
        usage("images and programs in use", state_dir.glob("kept"), counts=False),
        usage("audit log", state_dir.glob("audit*"), counts=False),
        usage("tokens and leases", state_dir.glob("state.db*"), counts=False),
        usage("pools' snapshots", state_dir.glob("snapshots/*")),
        usage("variants' snapshots", state_dir.glob(f"{variant_snapshots.DIRECTORY}/*"), is_cache=True),
        usage("running machines", state_dir.glob("machines/*")),
        usage("builds under way", tenants.directory.glob("*/scratch/*")),
        usage("build cache", all_images - {*images, *of_tenants, *volumes}, is_cache=True),
        usage("other", [state_dir], counts=False),
    ]


def prune_without_daemon(state_dir: Path, progress: Progress) -> int:
    """Deletes the caches, and returns how many bytes that was."""
    snapshots, store = state_dir / variant_snapshots.DIRECTORY, ImageStore(state_dir)
    freed = sum(map(disk_usage, snapshots.glob("*")))
    shutil.rmtree(snapshots, ignore_errors=True)
    if store.templates.directory.exists():
        with store.locked(progress):
            freed += store.prune()
    tenants = TenantImageStore(state_dir)
    tenants.load()
    return freed + asyncio.run(tenants.trim(partial(images_of_machines, state_dir), cache_bytes=0))
