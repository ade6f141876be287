"""Turns OCI images into EROFS images. skopeo fetches, and umoci unpacks."""

import hashlib
import json
import os
import platform
import shutil
import subprocess
import tarfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vmpool.errors import BadRequest, HostError
from vmpool.host.files import file_digest
from vmpool.host.programs import find_program, require_programs
from vmpool.images import rootfs
from vmpool.images.cache import Progress, content_key
from vmpool.images.tools import run_tool
from vmpool.text import printable

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
_MEDIA = "application/vnd.oci.image"
_INSPECT_S = 600
_REMEDY = "Correct the cause and build again"


@dataclass(frozen=True)
class Registries:
    """These settings say how to log in to registries, and whether to require TLS."""

    authfile: str | None = None
    insecure: bool = False

    def options(self, side: str = "") -> list[str]:
        """Returns skopeo's options. `side` is the prefix that `skopeo copy` needs, such as `src-`."""
        options = []
        if self.authfile:
            options.append(f"--authfile={self.authfile}")
        if self.insecure:
            options.append(f"--{side}tls-verify=false")
        return options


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
    argv = [
        find_program("skopeo"),
        f"--tmpdir={scratch}",
        "inspect",
        "--config",
        *registries.options(),
        location,
    ]
    try:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=_INSPECT_S)
    except subprocess.TimeoutExpired:
        raise HostError(f"The registry of {name} did not answer. Try again.") from None
    if done.returncode:
        problem = printable(done.stderr.strip().rpartition(b"msg=")[2], 500)
        raise HostError(
            f"Cannot read the image {printable(name, 200)}: {problem}. Check its name. "
            "A private registry needs `skopeo login` or --authfile, and one without TLS needs --insecure."
        )
    image = Image(location, json.loads(done.stdout))
    kind = f"{image.config.get('os')}/{image.config.get('architecture')}"
    if kind != f"linux/{ARCHITECTURE}":
        raise BadRequest(f"{name} is for {printable(kind, 40)}. This host needs linux/{ARCHITECTURE}.")
    return image


def convert(image: Image, registries: Registries, target: Path, scratch: Path, progress: Progress) -> None:
    """Fetches an image's layers, and writes them to `target` as one EROFS image."""
    # Uncompressed, since umoci cannot read zstd.
    copy = ("copy", "--dest-decompress", *registries.options("src-"), image.location, f"dir:{scratch}/copy")
    run_tool("skopeo", f"--tmpdir={scratch}", *copy, on_line=progress.tick, remedy=_REMEDY)
    layers = [scratch / "copy" / os.path.basename(digest.partition(":")[2]) for digest in image.layers]
    if not all(path.is_file() for path in layers):
        raise HostError("The image changed while it was fetched, or its layers are not those that it names.")
    from_layers(layers, target, scratch, progress, [path.name for path in layers])


def from_layers(
    layers: list[Path], target: Path, scratch: Path, progress: Progress, digests: list[str] | None = None
) -> None:
    """Unpacks layers in order, and writes the result to `target` as an EROFS image.

    The layers are untrusted tar files, and are moved away.
    """
    require_programs("umoci", "mkfs.erofs")
    layout, tree = scratch / "layout", scratch / "tree"
    _write_layout(layout, layers, digests or [file_digest(path) for path in layers])
    progress.tick("unpacking")
    run_tool("umoci", "raw", "unpack", f"--image={layout}:image", tree, remedy=_REMEDY)
    shutil.rmtree(layout)
    _make_mount_points(tree)
    progress.tick("packing the image")
    rootfs.pack(tree, target)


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
