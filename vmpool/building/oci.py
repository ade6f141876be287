"""Turns OCI images into EROFS images. skopeo fetches, and umoci unpacks."""

import hashlib
import json
import os
import platform
import shutil
import stat
import subprocess
import tarfile
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from vmpool.building.registries import Registries
from vmpool.errors import BadRequest, HostError
from vmpool.host.files import file_digest
from vmpool.host.programs import require_programs
from vmpool.images import rootfs
from vmpool.images.cache import Progress, content_key
from vmpool.images.tools import plain_output, run_confined, run_tool, tied_to_this_process
from vmpool.text import printable, size

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
_MEDIA = "application/vnd.oci.image"
_INSPECT_S = 600
_BLOCK_BYTES = 4096
_SPARE_BYTES = 256 << 20
_REMEDY = "Correct the cause and build again"


@dataclass(frozen=True)
class Image:
    """This is an OCI image that has been inspected, but perhaps not fetched."""

    location: str
    """As skopeo names it."""
    config: dict[str, Any]

    @property
    def layers(self) -> list[str]:
        """Returns the digests of the uncompressed layers, which umoci checks."""
        return [str(digest) for digest in self.config["rootfs"]["diff_ids"]]

    @property
    def key(self) -> str:
        """Returns the cache key, which depends on the layers alone."""
        return content_key(["image", *self.layers])

    @property
    def settings(self) -> dict[str, Any]:
        """Returns the user, working directory and variables that a template takes from the image."""
        own = self.config.get("config") or {}
        env = dict(pair.split("=", 1) for pair in own.get("Env") or () if "=" in pair[1:])
        return {"user": own.get("User") or "root", "workdir": own.get("WorkingDir") or "/", "env": env}


def archive_location(path: Path, scratch: Path) -> str:
    """Returns skopeo's name for an OCI layout's directory, or for an OCI or Docker archive.

    An archive may be compressed.
    """
    # skopeo reads a colon in a path as the start of a tag.
    link = scratch / os.urandom(4).hex()
    link.symlink_to(path.resolve())
    if path.is_dir():
        return f"oci:{link}"
    try:
        with tarfile.open(path) as archive:
            names = {os.path.normpath(name) for name in archive.getnames()}
    except (tarfile.TarError, EOFError):
        names = set()
    if not names & {"manifest.json", "oci-layout"}:
        raise BadRequest(f"{path} is not an image archive. Make one with `docker save` or `podman save`.")
    return f"{'docker' if 'manifest.json' in names else 'oci'}-archive:{link}"


def inspect(location: str, name: str, registries: Registries, scratch: Path) -> Image:
    """Reads an image's configuration without its layers, and checks that this host can run it."""
    require_programs("skopeo", "umoci", "mkfs.erofs")
    try:
        with tempfile.TemporaryDirectory(dir=scratch) as work:
            command = ["inspect", "--config", *registries.options(), location]
            argv = tied_to_this_process(
                [*registries.wrapper(Path(work)), *registries.skopeo(Path(work)), *command]
            )
            done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=_INSPECT_S)
    except subprocess.TimeoutExpired:
        raise HostError(f"The registry of {name} did not answer. Try again.") from None
    if done.returncode:
        problem = printable(done.stderr.strip().rpartition(b"msg=")[2], 500)
        raise HostError(
            f"Cannot read the image {printable(name, 200)}: {problem}. Check its name. {registries.remedy}"
        )
    image = Image(location, json.loads(done.stdout))
    kind = f"{image.config.get('os')}/{image.config.get('architecture')}"
    if kind != f"linux/{ARCHITECTURE}":
        raise BadRequest(f"{name} is for {printable(kind, 40)}. This host needs linux/{ARCHITECTURE}.")
    return image


def convert(image: Image, registries: Registries, target: Path, scratch: Path, progress: Progress) -> None:
    """Fetches an image's layers, and writes them to `target` as one EROFS image."""
    # Uncompressed, since umoci cannot read zstd. skopeo changes no layer while a signature covers it.
    options = ("--dest-decompress", "--remove-signatures", *registries.options("src-"))
    (work := scratch.resolve() / "pull").mkdir()
    copy = (*registries.skopeo(work), "copy", *options, image.location, f"dir:{work}/copy")
    run_tool(*copy, on_line=progress.tick, remedy=_REMEDY, wrapper=registries.wrapper(work))
    layers = [work / "copy" / os.path.basename(digest.partition(":")[2]) for digest in image.layers]
    if not all(path.is_file() and path.resolve() == path for path in layers):
        raise HostError("The image changed while it was fetched, or its layers are not those that it names.")
    from_layers(layers, target, scratch, progress, [path.name for path in layers])


def from_layers(
    layers: list[Path], target: Path, scratch: Path, progress: Progress, digests: list[str] | None = None
) -> None:
    """Unpacks layers in order, and writes the result to `target` as an EROFS image.

    The layers are untrusted tar files, and are moved away.
    """
    require_programs("umoci", "mkfs.erofs")
    most_bytes = _unpacked_bytes(layers, scratch) + _SPARE_BYTES
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        work = Path(name).resolve()
        layout, tree, packed = work / "layout", work / "tree", work / "image"
        confined = partial(run_confined, directory=work, most_file_bytes=2 * most_bytes, remedy=_REMEDY)
        _write_layout(layout, layers, digests or [file_digest(path) for path in layers])
        progress.tick("unpacking")
        confined("umoci", "raw", "unpack", f"--image={layout}:image", tree)
        shutil.rmtree(layout)
        plain_output(tree, stat.S_ISDIR)
        _make_mount_points(tree)
        progress.tick("packing the image")
        confined(*rootfs.PACK, packed, tree)
        plain_output(packed, stat.S_ISREG)
        packed.rename(target)


def _unpacked_bytes(layers: list[Path], scratch: Path) -> int:
    """Returns how much disk the layers' files take, or raises if the host lacks that."""
    total, room = 0, shutil.disk_usage(scratch).free - _SPARE_BYTES
    for layer in dict.fromkeys(layers):
        try:
            with tarfile.open(layer, "r:") as archive:
                while member := archive.next():
                    archive.members.clear()  # type: ignore[attr-defined]
                    # Once as files, and once more in the image.
                    if 2 * (total := total + member.size + _BLOCK_BYTES) > room:
                        problem = f"The image's files take more than {size(max(0, room) // 2)}"
                        raise HostError(f"{problem}, and the disk has no room to unpack and pack that.")
        except (tarfile.TarError, EOFError) as error:
            raise BadRequest(f"A layer of the image is no tar file ({printable(str(error), 100)}).") from None
    return total


def _write_layout(layout: Path, layers: list[Path], digests: list[str]) -> None:
    def described(digest: str, kind: str) -> dict[str, Any]:
        return {
            "mediaType": f"{_MEDIA}.{kind}",
            "digest": f"sha256:{digest}",
            "size": (blobs / digest).stat().st_size,
        }

    def stored(document: dict[str, Any], kind: str) -> dict[str, Any]:
        data = json.dumps(document).encode()
        digest = hashlib.sha256(data).hexdigest()
        (blobs / digest).write_bytes(data)
        return described(digest, f"{kind}.v1+json")

    blobs = layout / "blobs/sha256"
    blobs.mkdir(parents=True)
    for digest, path in dict(zip(digests, layers, strict=True)).items():
        path.rename(blobs / digest)
    content = {"type": "layers", "diff_ids": [f"sha256:{digest}" for digest in digests]}
    config = stored({"os": "linux", "architecture": ARCHITECTURE, "rootfs": content}, "config")
    descriptors = [described(digest, "layer.v1.tar") for digest in digests]
    manifest = stored({"schemaVersion": 2, "config": config, "layers": descriptors}, "manifest")
    manifest["annotations"] = {"org.opencontainers.image.ref.name": "image"}
    (layout / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [manifest]}))
    (layout / "oci-layout").write_text(json.dumps({"imageLayoutVersion": "1.0.0"}))


def _make_mount_points(tree: Path) -> None:
    """Creates the directories that a guest mounts on.

    The tree is the image's author's, so no link in it is followed.
    """
    tree.chmod(0o755)
    for name in (".vmpool", "proc", "sys", "dev", "etc", "tmp"):
        path = tree / name
        if path.is_symlink() and name in ("etc", "tmp"):
            continue
        if path.is_symlink() or not path.is_dir():
            path.unlink(missing_ok=True)
            path.mkdir()
            path.chmod(0o1777 if name == "tmp" else 0o755)
        # gVisor covers an empty /tmp with memory that no limit counts.
        if name == "tmp" and not any(path.iterdir()):
            (path / ".keep").touch(exist_ok=False)
