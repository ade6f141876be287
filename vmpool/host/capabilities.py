"""Tells which of Linux's capabilities this process lacks, as it may in a container."""

from collections.abc import Iterable
from pathlib import Path

_BITS = {
    "CHOWN": 0,
    "DAC_OVERRIDE": 1,
    "FOWNER": 3,
    "FSETID": 4,
    "SETPCAP": 8,
    "NET_ADMIN": 12,
    "SYS_CHROOT": 18,
    "SYS_ADMIN": 21,
    "MKNOD": 27,
    "SETFCAP": 31,
}


def lacking(names: Iterable[str]) -> list[str]:
    """Returns those of the capabilities that are not in effect. They are named without `CAP_`."""
    held = int(Path("/proc/self/status").read_text().partition("CapEff:")[2].split()[0], 16)
    return [name for name in names if not held >> _BITS[name] & 1]
