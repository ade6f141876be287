"""Runs the measures in turn, and writes what they found."""

import json
import os
import platform
import resource
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from vmpool import __version__, deadlines, paths
from vmpool.bench import (
    batch,
    cluster,
    e2b,
    footprint,
    latency,
    load,
    neighbour,
    network,
    payloads,
    plots,
    report,
    saving,
    transfer,
    watching,
)
from vmpool.bench.harness import Harness
from vmpool.config import Config, PoolConfig
from vmpool.errors import BadRequest
from vmpool.host.cpu import cpu_identity
from vmpool.host.programs import require_programs, require_root
from vmpool.images.cache import Progress
from vmpool.text import printable, size

MEASURES: dict[str, Callable[[Harness], None]] = {
    "fresh": latency.fresh,
    "mcp": latency.mcp,
    "pandas": payloads.first_pandas_cell,
    "e2b": e2b.e2b,
    "live": latency.live,
    "empty": latency.empty,
    "template": latency.template,
    "volume": latency.volume,
    "burst": latency.burst,
    "cli": latency.command_line,
    "sustained": load.sustained,
    "batch": batch.batch,
    "files": transfer.files,
    "network": network.network,
    "saving": saving.saving,
    "watching": watching.watching,
    "cluster": cluster.cluster,
    "neighbour": neighbour.neighbour,
    "scale": footprint.scale,
    "idle": footprint.idle,
    "curve": load.curve,
    "payloads": payloads.payloads,
}
_STAT = Path("/proc/stat")


def _describe_machine(harness: Harness) -> dict[str, str]:
    memory = size(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    cpu = cpu_identity().get("model name", platform.machine())
    facts = {
        "Run": f"{time.strftime('%Y-%m-%d')}, vmpool {__version__}, Python {platform.python_version()}",
        "Host": f"{len(os.sched_getaffinity(0))} cores of {cpu}, {memory}, Linux {platform.release()}",
        "Runtime": (
            f"{harness.pool.runtime} {harness.source.runtime.version}, because {harness.source.choice.why}"
        ),
        "Sandbox": f"{harness.pool.vcpus} vCPU, {harness.pool.memory_mib} MiB",
    }
    if harness.quick:
        facts["Quick"] = "small pools and few samples; these figures only show that each measure runs"
    if deadlines.SCALE > 1:
        facts["Slowed"] = (
            "VMPOOL_TIME_SCALE is set; on an emulated host these times are not the runtime's speed"
        )
    return facts


def run_bench(config: Config, only: Sequence[str], quick: bool, output: Path, progress: Progress) -> str:
    """Runs the measures, and returns the report, which is also in `output`.

    The first pool sets the runtime and the sizes.
    """
    if unknown := set(only) - MEASURES.keys():
        name = next(iter(unknown))
        raise BadRequest(f"There is no measure `{printable(name, 40)}`. Use any of: {', '.join(MEASURES)}.")
    require_root("The benchmark")
    require_programs("setpriv")
    os.umask(0o022)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for name in ("VMPOOL_URL", "VMPOOL_TOKEN"):
        os.environ.pop(name, None)
    for directory in (output, Path(paths.state_dir())):
        directory.mkdir(parents=True, exist_ok=True)
    sizes = {"runtime", "vcpus", "memory_mib", "disk_mib", "max_processes"}
    pool = PoolConfig(**next(iter(config.pools.values())).model_dump(include=sizes))
    with tempfile.TemporaryDirectory(prefix="bench-", dir=paths.state_dir()) as home:
        harness = Harness(config, pool, Path(home).resolve(), quick, progress)
        harness.results.machine = _describe_machine(harness)
        before = _STAT.read_text()
        for name in dict.fromkeys(only or MEASURES):
            MEASURES[name](harness)
            harness.results.machine["Stolen"] = report.stolen_time(before, _STAT.read_text())
            # After each measure, so that an interrupted run keeps what it has.
            (output / "results.json").write_text(json.dumps(report.as_json(harness.results), indent=1))
            (output / "report.md").write_text(report.as_markdown(harness.results))
        plots.draw(harness, output)
    return report.as_markdown(harness.results)
