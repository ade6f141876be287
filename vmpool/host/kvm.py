"""What can be told about the host's CPU and KVM without booting a guest."""

import os
import platform
from functools import cache
from pathlib import Path

_IDENTITY = (
    "vendor_id",
    "model",
    "model name",
    "stepping",
    "flags",
    "CPU implementer",
    "CPU part",
    "Features",
)


@cache
def cpu_identity() -> dict[str, str]:
    """The first processor's make and features, which a snapshot depends on."""
    identity = {}
    with open("/proc/cpuinfo") as lines:
        for line in lines:
            if not line.strip():
                break
            key, _, value = line.partition(":")
            if key.strip() in _IDENTITY:
                identity[key.strip()] = value.strip()
    return identity


def kvm_problem() -> str | None:
    """Says why no guest can boot here. None is no proof that one can."""
    try:
        os.close(os.open("/dev/kvm", os.O_RDWR))
    except FileNotFoundError:
        return "this host has no /dev/kvm"
    except OSError as error:
        return f"/dev/kvm cannot be opened ({error.strerror})"
    if Path("/sys/module/kvm_pvm").exists():
        return "this host's KVM is PVM, which cannot boot an ordinary guest kernel"
    if platform.machine() == "x86_64" and not {"vmx", "svm"} & set(cpu_identity().get("flags", "").split()):
        return "this host's CPU offers neither VT-x nor AMD-V"
    return None
