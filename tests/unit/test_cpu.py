"""Which changes of the host keep saved memory from being restored."""

import pytest

from vmpool.cluster.reports import cpu_mark
from vmpool.host.cpu import cpu_mismatch

X86 = {"vendor_id": "GenuineIntel", "model": "143", "model name": "Xeon", "flags": "fpu pti sse4_2 avx2"}
ARM = {"CPU implementer": "0x41", "CPU part": "0xd40", "Features": "fp asimd sve"}


def test_the_flags_that_a_kernel_update_changes_do_not_matter():
    updated = X86 | {"flags": "fpu sse4_2 avx2 ibpb_exit_to_user xtopology"}
    assert cpu_mismatch(X86, updated) is None
    assert cpu_mark(X86) == cpu_mark(updated)


@pytest.mark.parametrize(("cpu", "key", "feature"), [(X86, "flags", "avx512f"), (ARM, "Features", "sve2")])
def test_instructions_may_be_gained_and_not_lost(cpu, key, feature):
    richer = cpu | {key: f"{cpu[key]} {feature}"}
    assert cpu_mismatch(cpu, richer) is None
    assert cpu_mismatch(richer, cpu) == f"it was saved on a CPU with {feature}, which this one lacks"


def test_another_model_is_named():
    assert cpu_mismatch(X86, X86 | {"model": "106"}) == "it was saved on another CPU (Xeon)"
