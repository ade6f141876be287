"""What was known of the runtimes and of KVM when this vmpool was released: their holes, and what was tested.

Each text gives the problem in its first sentence, and the remedy after it.
"""

import re

from vmpool.images.releases import FIRECRACKER_VERSION, GVISOR_VERSION

Version = tuple[int, ...]

# Each hole with its spans of versions: the first that has it, and the first that does not.
_FIRECRACKER: dict[str, list[tuple[Version, Version]]] = {
    "CVE-2026-1386 (the jailer overwrites host files)": [((0,), (1, 13, 2)), ((1, 14), (1, 14, 1))],
    "CVE-2026-5747 (a guest writes out of bounds, with PCI)": [((1, 13), (1, 14, 4)), ((1, 15), (1, 15, 1))],
    "a guest can use up host memory through the entropy device": [((0,), (1, 14, 4)), ((1, 15), (1, 15, 1))],
    "vsock can hang or lose data after a restore": [((0,), (1, 17))],
}
# The first release of each series in which a guest that may nest cannot escape from KVM on x86.
_KVM_FIXED = {(6, 1): 177, (6, 6): 144, (6, 12): 95, (6, 18): 38, (7, 1): 3}
# By runtime and architecture, the versions on which the contract suite has passed.
_TESTED = {
    ("firecracker", "x86_64"): ("1.12.1",),
    ("gvisor", "x86_64"): ("release-20260817.0", "0.0~20240729.0"),
}


def of_testing(runtime: str, version: str, machine: str) -> str | None:
    """Warns of a runtime on which vmpool's own tests have not run."""
    if version in _TESTED.get((runtime, machine), ()):
        return None
    return (
        f"vmpool's tests had not run on {runtime} {version} for {machine} when this version was released. "
        "Run `vmpool drill` here, and `scripts/test` from a checkout."
    )


def of_firecracker(version: Version) -> str | None:
    holes = [
        hole for hole, spans in _FIRECRACKER.items() if any(low <= version < high for low, high in spans)
    ]
    if not holes:
        return None
    return (
        f"Firecracker {'.'.join(map(str, version))} has known faults: {'; '.join(holes)}. Replace its two "
        f"programs, or remove their keys and run `vmpool setup` to get {FIRECRACKER_VERSION}."
    )


def of_runsc(version: str) -> str | None:
    date = re.search(r"[0-9]{8}", version)
    if version.startswith("release-") and date and date[0] >= GVISOR_VERSION:
        return None
    lack = (
        f"lacks the security fixes made since {date[0]}"
        if date and date[0] < GVISOR_VERSION
        else "is not an official release"
    )
    return (
        f"runsc {version} {lack}. Replace the program that gvisor.binary names; without that key, run "
        f"`vmpool setup` where release {GVISOR_VERSION} can be downloaded."
    )


def of_host_kernel(release: str, build: str) -> str | None:
    """Takes those fields of `uname`. Debian gives the upstream version only in the second."""
    match = re.search(r"Debian (\d+)\.(\d+)\.(\d+)", build) or re.match(r"(\d+)\.(\d+)(?:\.(\d+))?", release)
    if not match:
        return None
    major, minor, patch = (int(number or 0) for number in match.groups())
    fixed = _KVM_FIXED.get((major, minor))
    if (major, minor) > max(_KVM_FIXED) or (fixed and patch >= fixed):
        return None
    target = f"{major}.{minor}.{fixed} or later" if fixed else "a current long-term release"
    return (
        f"Linux {major}.{minor}.{patch} lets a guest that may nest escape from KVM (CVE-2026-53359), "
        f"unless its vendor has added the fix. Upgrade to {target} and reboot, "
        "or load kvm_intel or kvm_amd with nested=0."
    )
