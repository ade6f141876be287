"""The runtimes' own programs: from the configuration, else from their official releases."""

import os
import platform
import shutil
import tarfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from vmpool.config import Config
from vmpool.errors import HostError
from vmpool.host.files import file_digest
from vmpool.images.cache import Artifact, Progress, content_key
from vmpool.images.tools import SUITE, debian_tree
from vmpool.text import size

FIRECRACKER_VERSION = "v1.17.0"
FIRECRACKER_RELEASES = "https://github.com/firecracker-microvm/firecracker/releases/download"
FIRECRACKER_SHA256 = {
    "x86_64": "06094a1108ae9e82aa4c23a775aa92758f53f1175d422270d9d6162cb9ade558",
    "aarch64": "e351ebe4f7a16b5873bbd51005d2e6767103cff4d5ebc829df2d3f95a93e2256",
}
GVISOR_VERSION = "20260817"
GVISOR_SHA512 = {
    "x86_64": "bd8271a7742f90e53373b2a8613f37f3ae2c765ff5e2e611a75a47167a323cab"
    "7519b149c50273307743491713525a14ad1b3e398651c93b16f3e248dfeff3dd",
}
"""An architecture that is missing here is checked against the value that lies beside its archive."""
GVISOR_HELPERS = "gvisor-bin"
"""The directory of programs that an official runsc needs beside it."""
GVISOR_RELEASES = "https://storage.googleapis.com/gvisor/releases/release"

_FIRECRACKER = Artifact("firecracker", content_key([FIRECRACKER_VERSION]), "Firecracker release", 100)
_GVISOR = Artifact("gvisor", content_key([GVISOR_VERSION]), "gVisor release", 600)
_DEBIAN_RUNSC = Artifact("runsc-debian", content_key([SUITE]), f"runsc of Debian {SUITE}", 200)


class Unreachable(HostError):
    """A download failed, as opposed to arriving with the wrong content."""


def _configured(key: str, path: str) -> Path:
    if not (os.path.isfile(path) and os.access(path, os.X_OK)):
        raise HostError(
            f"{key} is {path}, which is not an executable file. "
            "Correct the path, or remove the key and run `vmpool setup`."
        )
    return Path(path).resolve()


def find_firecracker(config: Config) -> tuple[Path, Path]:
    """Gives the paths of Firecracker and its jailer."""
    binary, jailer = config.firecracker.binary, config.firecracker.jailer
    if binary and jailer:
        return _configured("firecracker.binary", binary), _configured("firecracker.jailer", jailer)
    release = _FIRECRACKER.require()
    return release / "firecracker", release / "jailer"


def debian_runsc() -> Artifact:
    return _DEBIAN_RUNSC


def find_runsc(config: Config) -> Path:
    if config.gvisor.binary:
        return _configured("gvisor.binary", config.gvisor.binary)
    use_debian = _DEBIAN_RUNSC.path.exists() and not _GVISOR.path.exists()
    return (_DEBIAN_RUNSC if use_debian else _GVISOR).require() / "runsc"


def fetch_firecracker(config: Config, progress: Progress) -> None:
    def build(output: Path, scratch: Path) -> None:
        suffix = f"-{FIRECRACKER_VERSION}-{platform.machine()}"
        url = f"{FIRECRACKER_RELEASES}/{FIRECRACKER_VERSION}/firecracker{suffix}.tgz"
        archive = _download(url, scratch, progress)
        _verify(archive, url, "sha256", FIRECRACKER_SHA256[platform.machine()])
        names = {f"{program}{suffix}": program for program in ("firecracker", "jailer")}
        _unpack(archive, output, lambda member: names.get(member.name), required=list(names.values()))

    if not config.firecracker.binary:
        try:
            _FIRECRACKER.ensure(progress, build)
        except Unreachable as error:
            raise HostError(
                f"{error} Try again, or set firecracker.binary and firecracker.jailer to your own copies."
            ) from None
    find_firecracker(config)


def fetch_runsc(config: Config, progress: Progress) -> None:
    def place(member: PurePosixPath) -> str | None:
        if member.parent.name == GVISOR_HELPERS:
            return f"{GVISOR_HELPERS}/{member.name}"
        return "runsc" if member.name == "runsc" else None

    def build(output: Path, scratch: Path) -> None:
        # Without the `.0`, the address would follow any later release of the same day.
        url = f"{GVISOR_RELEASES}/{GVISOR_VERSION}.0/{platform.machine()}/gvisor.tar.bz2"
        expected = GVISOR_SHA512.get(platform.machine())
        if not expected:
            expected = _download(f"{url}.sha512", scratch, progress).read_text(errors="replace")[:128]
        archive = _download(url, scratch, progress)
        _verify(archive, url, "sha512", expected)
        _unpack(archive, output, place, required=["runsc"])

    if not config.gvisor.binary:
        try:
            _GVISOR.ensure(progress, build)
        except Unreachable as error:
            progress.say(f"{error} Taking the older runsc of Debian {SUITE} instead.")
            fetch_debian_runsc(config, progress)
    find_runsc(config)


def fetch_debian_runsc(config: Config, progress: Progress) -> None:
    def build(output: Path, scratch: Path) -> None:
        debian_tree(scratch / "debian", ["runsc"], "extract", config.images.debian_mirror, progress)
        shutil.copy(scratch / "debian/usr/bin/runsc", output)

    _DEBIAN_RUNSC.ensure(progress, build)


def _download(url: str, directory: Path, progress: Progress) -> Path:
    import requests

    target = directory / url.rpartition("/")[2]
    try:
        with requests.get(url, stream=True, timeout=(10, 60)) as response, target.open("wb") as file:
            if not response.ok:
                raise Unreachable(f"Cannot download {url} (HTTP {response.status_code}).")
            for chunk in response.iter_content(1 << 20):
                file.write(chunk)
                progress.tick(f"downloaded {size(file.tell())}")
    except requests.RequestException as error:
        raise Unreachable(f"Cannot download {url} ({type(error).__name__}).") from None
    return target


def _verify(archive: Path, url: str, algorithm: str, expected: str) -> None:
    if file_digest(archive, algorithm) != expected:
        raise HostError(
            f"{url} has the wrong {algorithm} checksum, so it was discarded. "
            "Run `vmpool setup` again; if this repeats, something alters your downloads."
        )


def _unpack(
    archive: Path, output: Path, place: Callable[[PurePosixPath], str | None], required: list[str]
) -> None:
    """Copies out the programs that `place` gives a name to. No path in the archive is followed."""
    with tarfile.open(archive) as tar:
        for member in tar:
            name = place(PurePosixPath(member.name)) if member.isfile() else None
            if name and (source := tar.extractfile(member)):
                target = output / name
                target.parent.mkdir(exist_ok=True)
                with target.open("wb") as file:
                    shutil.copyfileobj(source, file)
                target.chmod(0o755)
    for name in required:
        if not (output / name).exists():
            raise HostError(f"{archive.name} holds no {name}. Name your own copy in the configuration.")
