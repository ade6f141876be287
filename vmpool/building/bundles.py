"""Exports and imports templates, kernels and the agent as one file, so that a fleet builds them once.

A bundle is a tar file of an index and of members that are named for their SHA-256. The operator's own
templates are data, and import into any later vmpool. The rest are entries of the image cache, which only a
vmpool with the same recipe can use. Version 2 added the agent, and the time at which each entry was built.
"""

import hashlib
import io
import json
import os
import platform
import shutil
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vmpool.building.tree_archive import pack_tree, unpack_tree
from vmpool.errors import BadRequest
from vmpool.host.files import file_digest, flush_tree
from vmpool.images import kernel, rootfs
from vmpool.images.cache import Artifact, Progress
from vmpool.images.store import ImageStore
from vmpool.images.templates import BUILT_IN
from vmpool.text import check_name, printable

VERSION = 2
_INDEX = "vmpool-bundle.json"
_MAX_INDEX_BYTES = 16 << 20
_OWN_TEMPLATE = "template"

_Item = dict[str, Any]


@dataclass(frozen=True)
class _CacheEntry:
    """This is an entry of the image cache that a bundle can carry."""

    artifact: Artifact
    file_name: str | None
    """The one file of it that is carried. With None, its whole directory is, as a tar file."""


def _cache_entries() -> dict[tuple[str, str], _CacheEntry]:
    """Returns what this vmpool can carry, by an item's kind and name."""
    entries = {
        ("built-in", name): _CacheEntry(rootfs.template_image(name), rootfs.IMAGE) for name in BUILT_IN
    }
    for artifact in (kernel.guest_kernel(docker=False), kernel.guest_kernel(docker=True)):
        entries["kernel", artifact.name] = _CacheEntry(artifact, kernel.KERNEL)
    for artifact in rootfs.agent_parts():
        entries["agent", artifact.name] = _CacheEntry(artifact, None)
    return entries


def export_bundle(store: ImageStore, names: Sequence[str], with_kernels: bool, target: Path) -> None:
    """Writes the named templates, the kernels if asked, and the agent."""
    entries = _cache_entries()
    built = [key for key, entry in entries.items() if entry.artifact.path.exists()]
    wanted = [("built-in" if name in BUILT_IN else _OWN_TEMPLATE, name) for name in dict.fromkeys(names)]
    if with_kernels:
        # With none built, asking for the usual one gives the error.
        wanted += [(kind, name) for kind, name in built if kind == "kernel"] or [("kernel", "kernel")]
    wanted += [(kind, name) for kind, name in built if kind == "agent"]
    items: list[_Item] = []
    files: dict[str, Path] = {}
    for kind, name in wanted:
        item: _Item = {"kind": kind, "name": name}
        if kind == _OWN_TEMPLATE:
            template = store.templates.find(name)
            file = Path(template.image)
            item["record"] = store.templates.as_record(template)
        else:
            entry = entries[kind, name]
            file = _as_file(entry, store.scratch)
            item["key"] = entry.artifact.key
            item["built_at"] = _built_at(entry.artifact)
        item["sha256"] = file_digest(file)
        items.append(item)
        files[item["sha256"]] = file
    _write_bundle(items, files, target)


def _as_file(entry: _CacheEntry, scratch: Path) -> Path:
    directory = entry.artifact.require()
    if entry.file_name:
        return directory / entry.file_name
    archive = scratch / f"{entry.artifact.name}.tar"
    pack_tree(directory, archive)
    return archive


def _built_at(artifact: Artifact) -> int:
    return int(artifact.path.stat().st_mtime)


def _write_bundle(items: list[_Item], files: dict[str, Path], target: Path) -> None:
    index = json.dumps({"version": VERSION, "machine": platform.machine(), "items": items}, indent=1).encode()
    partial_file = target.with_name(f"{target.name}.partial")
    try:
        with tarfile.open(partial_file, "w", dereference=True) as bundle:
            info = tarfile.TarInfo(_INDEX)
            info.size = len(index)
            bundle.addfile(info, io.BytesIO(index))
            for sha256, file in files.items():
                bundle.add(file, sha256)
        partial_file.rename(target)
    finally:
        partial_file.unlink(missing_ok=True)


def import_bundle(store: ImageStore, source: Path, progress: Progress) -> list[str]:
    """Imports what this vmpool can use, and reports the rest. Returns the operator's own templates' names."""
    entries = _cache_entries()
    templates, skipped = [], []
    try:
        with tarfile.open(source) as bundle:
            items = _read_index(bundle, source)
            for item in items:
                entry = entries.get((item["kind"], item["name"]))
                if item["kind"] == _OWN_TEMPLATE:
                    _import_template(bundle, item, store, progress)
                    templates.append(item["name"])
                elif entry and entry.artifact.key == item["key"]:
                    _import_cache_entry(bundle, item, entry, progress)
                else:
                    skipped.append(entry.artifact.title if entry else printable(item["name"], 64))
    except (tarfile.TarError, EOFError, KeyError, ValueError, TypeError, OverflowError) as error:
        raise BadRequest(
            f"{source} is damaged, or is not from `vmpool template export` ({printable(str(error), 100)})."
        ) from None
    remedy = "Run `vmpool setup`, or export again with this version."
    if skipped and len(skipped) == len(items):
        raise BadRequest(f"All of {source} is for another version of vmpool: {', '.join(skipped)}. {remedy}")
    for title in skipped:
        progress.say(f"{title}: skipped, since it is for another version of vmpool. {remedy}")
    return templates


def _read_index(bundle: tarfile.TarFile, source: Path) -> list[_Item]:
    index = json.loads((bundle.extractfile(_INDEX) or io.BytesIO()).read(_MAX_INDEX_BYTES))
    if index["version"] > VERSION:
        raise BadRequest(f"{source} was written by a newer vmpool. Upgrade this one.")
    if index["machine"] != platform.machine():
        raise BadRequest(
            f"{source} is for {printable(index['machine'], 20)}, and this host is {platform.machine()}."
        )
    items: list[_Item] = index["items"]
    for item in items:
        if item["kind"] == _OWN_TEMPLATE and check_name(item["name"]) in BUILT_IN:
            raise ValueError("a built-in template's name")
    return items


def _open_member(bundle: tarfile.TarFile, item: _Item) -> Any:
    return bundle.extractfile(item["sha256"]) or io.BytesIO()


def _verify(item: _Item, content: Any) -> None:
    if hashlib.file_digest(content, "sha256").hexdigest() != item["sha256"]:
        raise ValueError(f"{item['name']} has the wrong checksum")


def _extract(bundle: tarfile.TarFile, item: _Item, target: Path) -> None:
    with target.open("w+b") as file:
        shutil.copyfileobj(_open_member(bundle, item), file, 1 << 20)
        file.seek(0)
        _verify(item, file)


def _import_template(bundle: tarfile.TarFile, item: _Item, store: ImageStore, progress: Progress) -> None:
    template = store.templates.from_record(item["record"], f"The template {item['name']}")
    key = os.path.basename(item["sha256"])
    image = store.cached(key) or store.add(key, lambda target, _: _extract(bundle, item, target))
    store.templates.save(item["name"], replace(template, image=str(image)))
    progress.say(f"template `{item['name']}`: imported")


def _import_cache_entry(bundle: tarfile.TarFile, item: _Item, entry: _CacheEntry, progress: Progress) -> None:
    """Takes the entry if this host has none or an older build. That patches a host that cannot build."""
    artifact = replace(entry.artifact, needs_mib=0)
    built_at = item.get("built_at")

    def keep_age(path: Path) -> None:
        # `vmpool doctor` takes an image's age from its file or its directory.
        if built_at:
            os.utime(path, (built_at, built_at))

    def fill(output: Path, scratch: Path) -> None:
        if entry.file_name:
            _extract(bundle, item, output / entry.file_name)
            keep_age(output / entry.file_name)
        else:
            _extract(bundle, item, scratch / "tree.tar")
            unpack_tree(scratch / "tree.tar", output)
            flush_tree(output)

    earlier = artifact.generations
    if earlier and built_at and built_at > _built_at(artifact):
        # First, since a damaged bundle must not leave the host's own build marked as outdated.
        _verify(item, _open_member(bundle, item))
        artifact.outdate()
    directory = artifact.ensure(progress, fill)
    if directory not in earlier:
        keep_age(directory)
