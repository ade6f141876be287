"""Tells what can be known of the host's KVM without booting a guest."""

import os
import platform
from pathlib import Path

from vmpool.host.cpu import cpu_identity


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
