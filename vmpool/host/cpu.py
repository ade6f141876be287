"""Identifies the host's CPU, and tells whether a snapshot that was taken on another can run on it."""

import os
import re
from functools import cache

_MAKE = ("vendor_id", "model", "model name", "stepping", "CPU implementer", "CPU part")
_X86_FLAGS, _ARM_FLAGS = "flags", "Features"
# On x86, Linux lists its own settings and mitigations among the flags, and those change with the kernel.
_X86_INSTRUCTIONS = re.compile(
    r"(s?sse|avx|amx|apx|bmi|fma|xsave|movdir).*|abm|adx|aes|clflushopt|clwb|cx16|f16c|fsgsbase|gfni|hle|movbe|"
    r"pclmulqdq|pku|pni|popcnt|rdpid|rdrand|rdseed|rdtscp|rtm|serialize|sha_ni|vaes|vpclmulqdq|waitpkg"
)

CpuIdentity = dict[str, str]
"""Fields of /proc/cpuinfo, as manifests store them."""


@cache
def cpu_identity() -> CpuIdentity:
    """Reads the first processor's make and features."""
    identity = {}
    with open("/proc/cpuinfo") as lines:
        for line in lines:
            if not line.strip():
                break
            key, _, value = line.partition(":")
            if key.strip() in (*_MAKE, _X86_FLAGS, _ARM_FLAGS):
                identity[key.strip()] = value.strip()
    return identity


def make_of(cpu: CpuIdentity) -> list[str | None]:
    """Returns the fields that name a CPU's vendor and model."""
    return [cpu.get(key) for key in _MAKE]


def instructions_of(cpu: CpuIdentity) -> set[str]:
    """Gives the features that a running program may have chosen its code by."""
    x86 = filter(_X86_INSTRUCTIONS.fullmatch, cpu.get(_X86_FLAGS, "").split())
    return {*x86, *cpu.get(_ARM_FLAGS, "").split()}


def cpu_mismatch(saved_on: CpuIdentity, here: CpuIdentity) -> str | None:
    """Says why memory that was saved on one CPU cannot run on the other, if it cannot."""
    if make_of(saved_on) != make_of(here):
        return f"it was saved on another CPU ({saved_on.get('model name', 'unknown')})"
    if lost := instructions_of(saved_on) - instructions_of(here):
        return f"it was saved on a CPU with {', '.join(sorted(lost))}, which this one lacks"
    return None


def parallel_tasks() -> int:
    """Returns how many machines to start or remove at once: twice the cores, since each also waits."""
    return 2 * len(os.sched_getaffinity(0))
