"""Holds the baselines that use a runtime with no daemon: the fewest blocking steps to an answer.

They get the same images and limits as vmpool's sandboxes, and share none of its start-up code.
"""

from vmpool.bench.bare.firecracker import BareFirecracker
from vmpool.bench.bare.guest import BareRuntime
from vmpool.bench.bare.gvisor import BareGvisor
from vmpool.bench.harness import Harness


def bare_runtime(harness: Harness) -> BareRuntime:
    """Returns the baseline for the harness's runtime."""
    runtime_type = BareGvisor if harness.pool.runtime == "gvisor" else BareFirecracker
    return runtime_type(harness.config, harness.source.spec, harness.home)
