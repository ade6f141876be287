"""Says how to get a missing program on the host's distribution."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass

IMPORT_A_BUNDLE = (
    "On a Debian or Ubuntu host with the same vmpool, run `vmpool setup --build-only` and "
    "`vmpool template export python --kernel -o bundle.tar`, naming the templates that you use. "
    "Then run `vmpool template import bundle.tar` and `vmpool setup` here."
)

_COMMON_PACKAGES = {
    "fsck.erofs": "erofs-utils",
    "mkfs.erofs": "erofs-utils",
    "mkfs.ext4": "e2fsprogs",
    "nft": "nftables",
    "setpriv": "util-linux",
    "systemctl": "systemd",
    "unshare": "util-linux",
}
_ELF_HEADER = "/usr/include/gelf.h"
# Only templates are built with these, and some releases outside Debian's family lack them.
_TEMPLATE_BUILDERS = {"mkfs.erofs", "skopeo", "umoci"}


@dataclass(frozen=True)
class _Family:
    """Distributions that share a package manager and the names of their packages."""

    install_command: str
    packages: dict[str, str]
    """By program, where the name is neither the program's nor in `_COMMON_PACKAGES`."""


_DEBIAN = _Family(
    "apt-get install",
    {_ELF_HEADER: "libelf-dev", "xz": "xz-utils", "groupadd": "passwd", "groupdel": "passwd"},
)
_FEDORA = _Family(
    "dnf install",
    {_ELF_HEADER: "elfutils-libelf-devel", "groupadd": "shadow-utils", "groupdel": "shadow-utils"},
)
_SUSE = _Family("zypper install", {_ELF_HEADER: "libelf-devel", "groupadd": "shadow", "groupdel": "shadow"})
_ARCH = _Family("pacman -S", {_ELF_HEADER: "libelf", "groupadd": "shadow", "groupdel": "shadow"})

# By the words of ID and ID_LIKE in os-release.
_FAMILIES = {
    "debian": _DEBIAN,
    "ubuntu": _DEBIAN,
    "fedora": _FEDORA,
    "rhel": _FEDORA,
    "amzn": _FEDORA,
    "suse": _SUSE,
    "opensuse": _SUSE,
    "sles": _SUSE,
    "arch": _ARCH,
}


def _host_family() -> _Family | None:
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        return None
    names = [release["ID"], *release.get("ID_LIKE", "").split()]
    return next((_FAMILIES[name] for name in names if name in _FAMILIES), None)


def how_to_get(programs: Sequence[str]) -> str:
    """Gives the remedy for missing programs, in whole sentences."""
    family = _host_family()
    if family is not _DEBIAN and "mmdebstrap" in programs:
        return f"Only Debian's family packages mmdebstrap, so bring the images in a bundle. {IMPORT_A_BUNDLE}"
    names = _COMMON_PACKAGES | (family.packages if family else {})
    packages = " ".join(sorted({names.get(program, program) for program in programs}))
    if family:
        remedy = f"Install it with `{family.install_command} {packages}`."
    else:
        remedy = f"Install your distribution's packages for {packages}."
    if family is not _DEBIAN and _TEMPLATE_BUILDERS.intersection(programs):
        remedy += " If there is no such package, build on a Debian host and use `vmpool template import`."
    return remedy
