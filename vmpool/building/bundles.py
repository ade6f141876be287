"""Templates and kernels as one file, so that a fleet builds them once."""

import io
import json
import os
import platform
import shutil
import tarfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from vmpool.config.fields import check_name
from vmpool.errors import BadRequest
from vmpool.host.files import file_digest
from vmpool.images import kernel, rootfs
from vmpool.images.cache import Artifact, Progress
from vmpool.images.store import ImageStore
from vmpool.images.templates import BUILT_IN
from vmpool.text import printable

VERSION = 1
_INDEX = "vmpool-bundle.json"
_MAX_INDEX_BYTES = 16 << 20
_KERNELS = {"kernel": False, "docker-kernel": True}


def _artifact(kind: str, name: str) -> tuple[Artifact, str]:
    if kind == "kernel":
        return kernel.guest_kernel(_KERNELS[name]), kernel.KERNEL
    return rootfs.template_image(BUILT_IN[BUILT_IN.index(name)]), rootfs.IMAGE


def export_bundle(store: ImageStore, names: Sequence[str], with_kernels: bool, target: Path) -> None:
    wanted = [("built-in" if name in BUILT_IN else "template", name) for name in dict.fromkeys(names)]
    if with_kernels:
        built = [name for name, docker in _KERNELS.items() if kernel.guest_kernel(docker).path.exists()]
        wanted += [("kernel", name) for name in built or ["kernel"]]
    items, files = [], []
    for kind, name in wanted:
        if kind == "template":
            template = store.templates.find(name)
            file, details = Path(template.image), {"record": store.templates.as_record(template)}
        else:
            artifact, file_name = _artifact(kind, name)
            file, details = artifact.require() / file_name, {"key": artifact.key}  # type: ignore[dict-item]
        items.append({"kind": kind, "name": name, "sha256": file_digest(file), **details})
        files.append(file)
    index = json.dumps({"version": VERSION, "machine": platform.machine(), "items": items}, indent=1).encode()
    partial_file = target.with_name(f"{target.name}.partial")
    try:
        with tarfile.open(partial_file, "w", dereference=True) as bundle:
            info = tarfile.TarInfo(_INDEX)
            info.size = len(index)
            bundle.addfile(info, io.BytesIO(index))
            for sha256, file in dict(zip((item["sha256"] for item in items), files, strict=True)).items():
                bundle.add(file, str(sha256))
        partial_file.rename(target)
    finally:
        partial_file.unlink(missing_ok=True)


def import_bundle(store: ImageStore, source: Path, progress: Progress) -> list[str]:
    """Gives the names of the operator's own templates in it. No path in the file is followed."""
    try:
        with tarfile.open(source) as bundle:
            items = _read_index(bundle, source)
            for item in items:
                _import_item(store, item, partial(_take, bundle, item), progress)
    except (tarfile.TarError, EOFError, KeyError, ValueError, TypeError) as error:
        raise BadRequest(
            f"{source} is damaged, or is not from `vmpool template export` ({printable(str(error), 100)})."
        ) from None
    return [item["name"] for item in items if item["kind"] == "template"]


def _read_index(bundle: tarfile.TarFile, source: Path) -> list[dict[str, Any]]:
    index = json.loads((bundle.extractfile(_INDEX) or io.BytesIO()).read(_MAX_INDEX_BYTES))
    if index["version"] > VERSION:
        raise BadRequest(f"{source} was written by a newer vmpool. Upgrade this one.")
    if index["machine"] != platform.machine():
        raise BadRequest(
            f"{source} is for {printable(index['machine'], 20)}, and this host is {platform.machine()}."
        )
    items: list[dict[str, Any]] = index["items"]
    for item in items:
        if item["kind"] == "template":
            if check_name(item["name"]) in BUILT_IN:
                raise ValueError("a built-in template's name")
        elif (artifact := _artifact(item["kind"], item["name"])[0]).key != item["key"]:
            raise BadRequest(
                f"The {artifact.title} in {source} is for another version of vmpool. Export it again."
            )
    return items


def _take(bundle: tarfile.TarFile, item: dict[str, Any], target: Path) -> None:
    with target.open("wb") as file:
        shutil.copyfileobj(bundle.extractfile(item["sha256"]) or io.BytesIO(), file, 1 << 20)
    if file_digest(target) != item["sha256"]:
        raise ValueError(f"{item['name']} has the wrong checksum")


def _import_item(
    store: ImageStore, item: dict[str, Any], take: Callable[[Path], None], progress: Progress
) -> None:
    if item["kind"] != "template":
        artifact, file_name = _artifact(item["kind"], item["name"])
        replace(artifact, needs_mib=0).ensure(progress, lambda output, _: take(output / file_name))
        return
    template = store.templates.from_record(item["record"], f"The template {item['name']}")
    key = os.path.basename(item["sha256"])
    image = store.cached(key) or store.add(key, lambda target, _: take(target))
    store.templates.save(item["name"], replace(template, image=str(image)))
    progress.say(f"template `{item['name']}`: imported")
