"""Measures how long one caller waits."""

import asyncio
import os
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import uvloop

from vmpool import AsyncClient, deadlines
from vmpool.bench import peers
from vmpool.bench.bare import bare_runtime
from vmpool.bench.bare.gvisor import BareGvisor
from vmpool.bench.figures import Figure, Goal, Series, check, timed_ms
from vmpool.bench.harness import ANSWER, CELL, Daemon, Harness
from vmpool.daemon.private import VMPOOL
from vmpool.text import size

IDLE_S = 1
_HOST_PYTHON = "the host's `python3 -c`"


def one_shot_ms(daemon: Daemon, idle_s: float) -> float:
    """Times a cell in a fresh sandbox, once the pool has been full for `idle_s`."""
    daemon.settle(idle_s)
    return timed_ms(lambda: daemon.client.run_code(CELL).value, ANSWER)


def _two_calls_ms(daemon: Daemon, idle_s: float, **options: Any) -> float:
    daemon.settle(idle_s)
    with ExitStack() as made:
        return timed_ms(
            lambda: made.enter_context(daemon.client.create(**options)).run_code(CELL).value, ANSWER
        )


def fresh(harness: Harness) -> None:
    """Measures a create and a first cell from a full pool, against the host's Python."""
    with harness.daemon(ready=2) as daemon:
        measures = {
            "Create + first cell, in one call": lambda: one_shot_ms(daemon, IDLE_S),
            "Create + first cell, in two calls": lambda: _two_calls_ms(daemon, IDLE_S),
            _HOST_PYTHON: lambda: peers.host_python_ms(daemon),
        }
        if peers.has(harness, "gvisor") and peers.has_runsc(harness):
            measures["create + exec with the `gvisor` package"] = lambda: peers.gvisor_package_ms(harness)
        one_call, two_calls, python, *package = harness.sample_in_turn(harness.size(50, 1), measures)
    for series, bound in ((one_call, 0.18), (two_calls, 0.25)):
        goals = [Goal("at most", bound), Goal("at most", 1, rank=95)]
        harness.results.figures.append(Figure(series, python, goals))
    harness.results.figures += [Figure(one_call, series, [Goal("faster", 80)]) for series in package]


def mcp(harness: Harness) -> None:
    """Measures one MCP call over HTTP, against a server that does nothing."""
    import httpx2
    from anyio.from_thread import start_blocking_portal
    from mcp import Client
    from mcp.client.streamable_http import streamable_http_client

    async def call_ms(client: Client) -> float:
        began = time.perf_counter()
        result = await client.call_tool("run_code", {"code": CELL})
        elapsed_ms = 1000 * (time.perf_counter() - began)
        check(getattr(result.content[0], "text", None), ANSWER)
        return elapsed_ms

    def caller(address: str) -> Callable[[], float]:
        def measure() -> float:
            daemon.settle(IDLE_S)
            return portal.call(call_ms, client)

        http = httpx2.AsyncClient(headers={"Authorization": f"Bearer {token}"}, trust_env=False, timeout=60)
        opened.enter_context(portal.wrap_async_context_manager(http))
        client = Client(streamable_http_client(f"http://{address}/mcp", http_client=http))
        opened.enter_context(portal.wrap_async_context_manager(client))
        # The first call also lists the tools.
        portal.call(call_ms, client)
        return measure

    with (
        peers.server(peers.PLAIN_MCP_SERVER) as plain,
        harness.daemon(ready=2, server={"listen": "127.0.0.1:0"}) as daemon,
        start_blocking_portal() as portal,
        ExitStack() as opened,
    ):
        token = peers.output_of(*VMPOOL, "token", "create", os.urandom(4).hex(), env=daemon.env).strip()
        measures = {
            "Create + first cell, as one MCP call over HTTP": caller(daemon.client.status()["listen"]),
            "a no-op tool on a plain `mcp` server": caller(plain),
        }
        ours, baseline = harness.sample_in_turn(harness.size(30, 1), measures)
    harness.results.figures.append(Figure(ours, baseline, [Goal("at most", 2)]))


def live(harness: Harness) -> None:
    """Measures cells and commands in a running sandbox, against Jupyter and `runsc exec`."""

    def sample(name: str, count: int, work: Callable[[], object], expected: object) -> Series:
        return harness.sample(name, count, lambda: timed_ms(work, expected))

    cells, commands = harness.size(1000, 20), harness.size(150, 3)
    with harness.daemon(ready=0) as daemon, daemon.client.create() as box:
        daemon.settle()
        cell = sample("A cell in a live sandbox", cells, lambda: box.run_code(CELL).value, ANSWER)
        program = sample('`run_command("true")`', commands, lambda: box.run_command("true").exit_code, 0)
        line = sample(
            '`run_command(":")`, which needs bash', commands, lambda: box.run_command(":").exit_code, 0
        )
    figures = [Figure(series, None) for series in (cell, program, line)]
    if peers.has(harness, "ipykernel", "jupyter_client"):
        figures[0] = Figure(cell, peers.jupyter_kernel(harness, cells), [Goal("at most", 0.3)])
    if peers.has_runsc(harness):
        runsc, snapshot = (
            BareGvisor(harness.config, harness.source.spec, harness.home),
            harness.home / "for-exec",
        )
        snapshot.mkdir()
        runsc.snapshot_relay(snapshot)

        def runsc_exec(*argv: str) -> Series:
            return sample(
                "`runsc exec` of it", commands, lambda: runsc.command(guest, "exec", guest.id, *argv), 0
            )

        with runsc.restore(snapshot) as guest:
            figures[1] = Figure(program, runsc_exec("/bin/true"), [Goal("faster", 4)])
            figures[2] = Figure(line, runsc_exec("/bin/bash", "-c", ":"))
    harness.results.figures += figures


def empty(harness: Harness) -> None:
    """Measures a create and a first cell from an empty pool, against a bare restore."""
    bare = bare_runtime(harness)

    def bare_ms() -> float:
        daemon.settle(0.2)
        with ExitStack() as made:
            return timed_ms(
                lambda: made.enter_context(bare.restore(harness.source.snapshot)).ask(CELL), ANSWER
            )

    with harness.daemon(ready=0) as daemon:
        measures = {
            "Pool empty: create + first cell": lambda: one_shot_ms(daemon, 0.2),
            f"{bare.restore_name} + first cell": bare_ms,
        }
        ours, baseline = harness.sample_in_turn(harness.size(30, 1), measures)
    emulated = deadlines.SCALE > 1
    harness.results.figures.append(Figure(ours, baseline, [Goal("at most", 1.25 if emulated else 0.9)]))


def template(harness: Harness) -> None:
    """Measures a claim that names a template, against one from an empty pool of that template."""
    # Another size makes it a variant, and leaves both with the same image.
    variant = {"template": harness.pool.template, "memory_mib": harness.pool.memory_mib + 1}
    with harness.daemon(ready=0, pools={"python": {"max_memory_mib": variant["memory_mib"]}}) as daemon:
        _two_calls_ms(daemon, 0.2, **variant)
        measures = {
            "A template's later claim + first cell": lambda: _two_calls_ms(daemon, 0.2, **variant),
            "the same from an empty pool": lambda: _two_calls_ms(daemon, 0.2),
        }
        ours, baseline = harness.sample_in_turn(harness.size(30, 1), measures)
    harness.results.figures.append(Figure(ours, baseline, [Goal("at most", 1.2)]))


def volume(harness: Harness) -> None:
    """Measures a claim with a large volume, against one without. Both restore a clone for the claim."""
    size_mib = harness.size(1024, 4)
    with harness.daemon(ready=0) as daemon:
        (folder := harness.home / "volume").mkdir()
        for number in range(size_mib):
            (folder / str(number)).write_bytes(os.urandom(1 << 20))
        daemon.client.create_volume("data", folder)
        shutil.rmtree(folder)
        with daemon.client.create(volumes={"/data": "data"}) as box:
            check(len(box.list_files("/data")), size_mib)
        measures = {
            f"A claim with a volume of {size(size_mib << 20)} + first cell": lambda: _two_calls_ms(
                daemon, 0.2, volumes={"/data": "data"}
            ),
            "the same without one": lambda: _two_calls_ms(daemon, 0.2),
        }
        ours, baseline = harness.sample_in_turn(harness.size(30, 1), measures)
        daemon.client.remove_volume("data")
    harness.results.figures.append(Figure(ours, baseline, [Goal("at most", 1.2)]))


def burst(harness: Harness) -> None:
    """Measures the slowest of many claims at once, against the host's Python."""
    size = harness.size(50, 4)

    async def slowest_ms() -> float:
        async with AsyncClient(daemon.url) as client:
            began = time.perf_counter()
            cells = await asyncio.gather(*(client.run_code(CELL) for _ in range(size)))
            elapsed_ms = 1000 * (time.perf_counter() - began)
        check({cell.value for cell in cells}, {ANSWER})
        return elapsed_ms

    def measure() -> float:
        daemon.settle(harness.size(IDLE_S, 0))
        return uvloop.run(slowest_ms())

    with harness.daemon(ready=size) as daemon:
        name = f"The slowest of {size} claims at once, each with a cell"
        measures = {name: measure, _HOST_PYTHON: lambda: peers.host_python_ms(daemon)}
        ours, python = harness.sample_in_turn(harness.size(9, 1), measures)
    harness.results.figures.append(Figure(ours, python, [Goal("at most", 10)]))


def command_line(harness: Harness) -> None:
    """Measures `vmpool run -c`, against the host's Python."""
    script = os.path.join(os.path.dirname(sys.executable), "vmpool")
    argv = [*([script] if os.path.exists(script) else VMPOOL), "run", "-c", CELL]

    def measure() -> float:
        daemon.settle()
        return timed_ms(lambda: peers.output_of(*argv, env=daemon.env), f"{ANSWER}\n")

    with harness.daemon(ready=2) as daemon:
        measures = {"`vmpool run -c`": measure, _HOST_PYTHON: lambda: peers.host_python_ms(daemon)}
        ours, python = harness.sample_in_turn(harness.size(30, 1), measures)
    harness.results.figures.append(Figure(ours, python, [Goal("at most", 12)]))
