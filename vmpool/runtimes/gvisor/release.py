"""Finds or downloads runsc, and tells its versions apart."""

import platform
import re
import shutil
from pathlib import Path, PurePosixPath

from vmpool.config import Config
from vmpool.images.cache import Artifact, Progress, content_key
from vmpool.images.tools import SUITE, debian_tree
from vmpool.runtimes import downloads

GVISOR_VERSION = "20260817"
GVISOR_SHA512 = {
    "x86_64": "bd8271a7742f90e53373b2a8613f37f3ae2c765ff5e2e611a75a47167a323cab"
    "7519b149c50273307743491713525a14ad1b3e398651c93b16f3e248dfeff3dd",
}
"""An architecture that is missing here is checked against the value that lies beside its archive."""
GVISOR_HELPERS = "gvisor-bin"
"""The directory of programs that an official runsc needs beside it."""
GVISOR_RELEASES = "https://storage.googleapis.com/gvisor/releases/release"

_GVISOR = Artifact("gvisor", content_key([GVISOR_VERSION]), "gVisor release", 600)
DEBIAN_RUNSC = Artifact("runsc-debian", content_key([SUITE]), f"runsc of Debian {SUITE}", 200)


def find_runsc(config: Config) -> Path:
    """Returns the configured runsc, or else the official one, or else Debian's."""
    if config.gvisor.binary:
        return downloads.configured("gvisor.binary", config.gvisor.binary)
    use_debian = DEBIAN_RUNSC.path.exists() and not _GVISOR.path.exists()
    return (DEBIAN_RUNSC if use_debian else _GVISOR).require() / "runsc"


def fetch_runsc(config: Config, progress: Progress) -> None:
    """Puts the official release into the cache, or Debian's runsc if that cannot be reached."""

    def name_for(member: PurePosixPath) -> str | None:
        if member.parent.name == GVISOR_HELPERS:
            return f"{GVISOR_HELPERS}/{member.name}"
        return "runsc" if member.name == "runsc" else None

    def build(output: Path, scratch: Path) -> None:
        # Without the `.0`, the address would follow any later release of the same day.
        url = f"{GVISOR_RELEASES}/{GVISOR_VERSION}.0/{platform.machine()}/gvisor.tar.bz2"
        expected = GVISOR_SHA512.get(platform.machine())
        if not expected:
            expected = downloads.download(f"{url}.sha512", scratch, progress).read_text(errors="replace")[
                :128
            ]
        archive = downloads.download(url, scratch, progress)
        downloads.verify(archive, url, "sha512", expected)
        downloads.unpack(archive, output, name_for, required=["runsc"])

    if not config.gvisor.binary:
        try:
            _GVISOR.ensure(progress, build)
        except downloads.Unreachable as error:
            progress.say(f"{error} Taking the older runsc of Debian {SUITE} instead.")
            fetch_debian_runsc(config, progress)
    find_runsc(config)


def fetch_debian_runsc(config: Config, progress: Progress) -> None:
    """Takes runsc out of Debian's package."""

    def build(output: Path, scratch: Path) -> None:
        debian_tree(scratch / "debian", ["runsc"], "extract", config.images.debian_mirror, progress)
        shutil.copy(scratch / "debian/usr/bin/runsc", output)

    DEBIAN_RUNSC.ensure(progress, build)


def date_of(version: str) -> tuple[int, int]:
    """Returns a version's date and the number after it, whatever prefix its packager chose, or zeros."""
    match = re.search(r"([0-9]{8})(?:\.([0-9]+))?", version)
    return (int(match[1]), int(match[2] or 0)) if match else (0, 0)


def is_official(version: str, since: str = "") -> bool:
    """Tells whether this is one of gVisor's own releases, and not older than `since`."""
    return version.startswith("release-") and date_of(version) >= date_of(since)


def advisory(version: str) -> str | None:
    """Warns of a runsc that is older than the pinned release, or is not an official one."""
    if is_official(version, since=GVISOR_VERSION):
        return None
    date, _ = date_of(version)
    if 0 < date < int(GVISOR_VERSION):
        lack = f"lacks the security fixes made since {date}"
    else:
        lack = "is not an official release"
    return (
        f"runsc {version} {lack}. Replace the program that gvisor.binary names; without that key, run "
        f"`vmpool setup` where release {GVISOR_VERSION} can be downloaded."
    )
