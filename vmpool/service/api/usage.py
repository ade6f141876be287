"""What a sandbox uses, measured when somebody asks, so that the others cost nothing."""

import asyncio
import time
from typing import Any

from vmpool.agent.replies import Usage
from vmpool.host.tasks import in_thread
from vmpool.service import requests
from vmpool.service.api.context import Context
from vmpool.service.lifecycle.sandbox import Sandbox

_KEPT = 60
_CPU_WINDOW_S = 0.2
_FRESH_S = 1


async def samples(context: Context, request: requests.OnSandbox) -> list[dict[str, Any]]:
    """The latest, oldest first. A paused sandbox has none, and stays paused."""
    sandbox = context.service.pausing.look_up(context.caller, request.sandbox)
    if not isinstance(sandbox, Sandbox):
        return []
    if not sandbox.samples or time.time() - sandbox.samples[-1]["time"] > _FRESH_S:
        sample = await _measure(context, sandbox)
        sandbox.samples = [*sandbox.samples[1 - _KEPT :], sample]
    return sandbox.samples


async def _measure(context: Context, sandbox: Sandbox) -> dict[str, Any]:
    """The host measures the CPU. Memory and disk are the guest's own word."""

    def cpu_and_time() -> tuple[float, float]:
        return sandbox.guest.machine.usage()[1], time.monotonic()

    cpu_before_s, began = await in_thread(cpu_and_time)
    await asyncio.sleep(_CPU_WINDOW_S)
    cpu_after_s, ended = await in_thread(cpu_and_time)
    usage = await context.call(sandbox, Usage, "usage", context.brief())
    sizes = sandbox.guest.origin["sizes"]
    share = (cpu_after_s - cpu_before_s) / (ended - began) / sizes["vcpus"]
    totals = {key: sizes[key] for key in ("vcpus", "memory_mib", "disk_mib")}
    return {"time": time.time(), "cpu_share": min(max(share, 0), 1), **usage.model_dump(), **totals}
