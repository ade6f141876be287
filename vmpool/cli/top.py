"""Defines `vmpool top`, a live view of pools and sandboxes."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import click

from vmpool.cli import common, nodes
from vmpool.client import admin_calls
from vmpool.client.blocking import Transport
from vmpool.rpc.admin_results import SandboxUsage, Status
from vmpool.text import size

_POOL_COLUMNS = ("runtime", "ready", "target", "starting", "waiting", "sandboxes")
_FIRST_LOOK_S = 0.3


class _View:
    """Asks the daemon for each view, and works out CPU load from the one before."""

    def __init__(self, transport: Transport, wanted: dict[str, Any]) -> None:
        self._transport = transport
        self._wanted = wanted
        self._cpu_s: dict[str, float] = {}
        self._looked_at = 0.0

    def look(self) -> list[str]:
        state = self._transport.send(admin_calls.status())
        boxes = self._transport.send(admin_calls.usage(**self._wanted))
        now = time.monotonic()
        loads: dict[str, float] = {}
        for box in boxes:
            spent_s = box["cpu_s"] - self._cpu_s.get(box["id"], box["cpu_s"])
            loads[box["id"]] = max(0, spent_s) / (now - self._looked_at)
        self._cpu_s, self._looked_at = {box["id"]: box["cpu_s"] for box in boxes}, now
        pools = ([name, *map(pool.get, _POOL_COLUMNS)] for name, pool in state["pools"].items())
        boxes.sort(key=lambda box: (-loads[box["id"]], -box["memory_bytes"]))
        return [
            _headline(state),
            "",
            *nodes.table(state),
            *common.table(["POOL", *map(str.upper, _POOL_COLUMNS)], pools),
            "",
            *nodes.with_nodes(
                ["ID", "POOL", "TENANT", "STATE", "CPU", "MEMORY", "AGE", "LABELS"],
                (_row(box, loads[box["id"]]) for box in boxes),
                boxes,
            ),
        ]


def _headline(state: Status) -> str:
    parts = [f"vmpool {state['version']}", f"{state['sandboxes']} running", f"{state['paused']} paused"]
    if "cluster" in state:
        reported = [node["host"] for node in state["cluster"]["nodes"]]
    else:
        reported = [state.get("host")]
    if hosts := [host for host in reported if host]:
        promised_mib = sum(host["promised_mib"] for host in hosts)
        budget_mib = sum(host["budget_mib"] for host in hosts)
        free_mib = sum(host["free_memory_mib"] for host in hosts)
        parts.append(f"{size(promised_mib << 20)} of {size(budget_mib << 20)} promised")
        parts.append(f"{size(free_mib << 20)} free")
    if state["draining"]:
        parts.append("draining")
    return ", ".join(parts)


def _row(box: SandboxUsage, load: float) -> list[str]:
    return [
        box["id"],
        box["pool"],
        box["tenant"],
        "busy" if box["busy"] else "idle",
        f"{load:.0%}",
        size(box["memory_bytes"]),
        f"{time.time() - box['created_at']:.0f}s",
        ",".join(f"{name}={value}" for name, value in box["labels"].items()),
    ]


@contextmanager
def _own_screen() -> Iterator[None]:
    click.echo("\x1b[?1049h\x1b[?25l\x1b[?7l", nl=False)
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        click.echo("\x1b[?7h\x1b[?25h\x1b[?1049l", nl=False)


@click.command()
@click.option("--interval", "interval_s", type=click.FloatRange(0.1, 3600), default=1.0, metavar="SECONDS")
@click.option("--once", is_flag=True, help="Print one view, as it does when the output is no terminal.")
@common.filter_options
def top(interval_s: float, once: bool, **wanted: Any) -> None:
    """Show pools and sandboxes as they change, the busiest first. Ctrl-C ends it."""
    with closing(Transport()) as transport:
        view = _View(transport, wanted)
        view.look()
        time.sleep(_FIRST_LOOK_S)
        if once or not sys.stdout.isatty():
            click.echo("\n".join(view.look()))
            return
        common.stop_on_signals()
        with _own_screen():
            while True:
                lines = view.look()[: os.get_terminal_size().lines or None]
                click.echo("\x1b[H" + "\x1b[K\n".join(lines) + "\x1b[J", nl=False)
                time.sleep(interval_s)
