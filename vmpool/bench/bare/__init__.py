"""The baselines that use a runtime with no daemon: the fewest blocking steps that reach an answer.

They get the same images and limits as vmpool's sandboxes, and share none of its start-up code.
"""

from vmpool.bench.bare.firecracker import BareFirecracker
from vmpool.bench.bare.guest import BareRuntime
from vmpool.bench.bare.gvisor import BareGvisor
from vmpool.bench.harness import Harness


def bare_runtime(harness: Harness) -> BareRuntime:
    runtime_type = BareGvisor if harness.pool.runtime == "gvisor" else BareFirecracker
    return runtime_type(harness.config, harness.source.spec, harness.home)
