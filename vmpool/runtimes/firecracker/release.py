"""Finds or downloads Firecracker and its jailer, and knows the holes of its releases."""

import platform
from pathlib import Path

from vmpool.config import Config
from vmpool.errors import HostError
from vmpool.images.cache import Artifact, Progress, content_key
from vmpool.runtimes import downloads
from vmpool.runtimes.firecracker.calls import Version

FIRECRACKER_VERSION = "v1.17.0"
FIRECRACKER_RELEASES = "https://github.com/firecracker-microvm/firecracker/releases/download"
FIRECRACKER_SHA256 = {
    "x86_64": "06094a1108ae9e82aa4c23a775aa92758f53f1175d422270d9d6162cb9ade558",
    "aarch64": "e351ebe4f7a16b5873bbd51005d2e6767103cff4d5ebc829df2d3f95a93e2256",
}

_FIRECRACKER = Artifact("firecracker", content_key([FIRECRACKER_VERSION]), "Firecracker release", 100)

# Each hole with its spans of versions: the first that has it, and the first that does not.
_HOLES: dict[str, list[tuple[Version, Version]]] = {
    "CVE-2026-1386 (the jailer overwrites host files)": [((0,), (1, 13, 2)), ((1, 14), (1, 14, 1))],
    "CVE-2026-5747 (a guest writes out of bounds, with PCI)": [((1, 13), (1, 14, 4)), ((1, 15), (1, 15, 1))],
    "a guest can use up host memory through the entropy device": [((0,), (1, 14, 4)), ((1, 15), (1, 15, 1))],
    "vsock can hang or lose data after a restore": [((0,), (1, 17))],
}


def find_firecracker(config: Config) -> tuple[Path, Path]:
    """Gives the paths of Firecracker and its jailer."""
    binary, jailer = config.firecracker.binary, config.firecracker.jailer
    if binary and jailer:
        return downloads.configured("firecracker.binary", binary), downloads.configured(
            "firecracker.jailer", jailer
        )
    release = _FIRECRACKER.require()
    return release / "firecracker", release / "jailer"


def fetch_firecracker(config: Config, progress: Progress) -> None:
    """Puts the official release into the cache, unless the configuration names other programs."""

    def build(output: Path, scratch: Path) -> None:
        suffix = f"-{FIRECRACKER_VERSION}-{platform.machine()}"
        url = f"{FIRECRACKER_RELEASES}/{FIRECRACKER_VERSION}/firecracker{suffix}.tgz"
        archive = downloads.download(url, scratch, progress)
        downloads.verify(archive, url, "sha256", FIRECRACKER_SHA256[platform.machine()])
        names = {f"{program}{suffix}": program for program in ("firecracker", "jailer")}
        downloads.unpack(
            archive, output, lambda member: names.get(member.name), required=list(names.values())
        )

    if not config.firecracker.binary:
        try:
            _FIRECRACKER.ensure(progress, build)
        except downloads.Unreachable as error:
            raise HostError(
                f"{error} Try again, or set firecracker.binary and firecracker.jailer to your own copies."
            ) from None
    find_firecracker(config)


def advisory(version: Version) -> str | None:
    """Names the known holes of a version, and the way to upgrade."""
    holes = [hole for hole, spans in _HOLES.items() if any(low <= version < high for low, high in spans)]
    if not holes:
        return None
    return (
        f"Firecracker {'.'.join(map(str, version))} has known faults: {'; '.join(holes)}. Replace its two "
        f"programs, or remove their keys and run `vmpool setup` to get {FIRECRACKER_VERSION}."
    )
