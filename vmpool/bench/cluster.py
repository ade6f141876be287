"""Measures what being one node of a cluster costs a claim and a cell, and the costs that size a fleet."""

import asyncio
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import uvloop

from vmpool.bench.figures import Figure, Goal, Series, check, timed_ms
from vmpool.bench.footprint import cpu_s
from vmpool.bench.harness import ANSWER, CELL, Daemon, Harness
from vmpool.bench.latency import IDLE_S, one_shot_ms
from vmpool.client.call import raw
from vmpool.cluster.kv_mirror import KvMirror
from vmpool.cluster.nats_connection import NatsConnection
from vmpool.cluster.reports import PoolReport, Report
from vmpool.cluster.secret import Secret
from vmpool.config.cluster import ClusterConfig
from vmpool.daemon.private import running
from vmpool.errors import HostError
from vmpool.host.programs import find_program
from vmpool.service.quotas import TenantUsage

_TENANTS = 20


def cluster(harness: Harness) -> None:
    """Measures two nodes against a single host. It is skipped without nats-server."""
    try:
        program = find_program("nats-server")
    except HostError:
        harness.results.skipped.append("The measure `cluster` needs nats-server on PATH.")
        return
    with ExitStack() as opened:
        url, nats_pid = opened.enter_context(_nats(program, harness.home / "nats"))
        (secret := harness.home / "cluster-secret").write_text(os.urandom(32).hex())
        shared = ClusterConfig(nats=[url], secret_file=str(secret), listen="127.0.0.1:0", node="bench")

        def node(name: str, ready: int) -> Daemon:
            section = shared.model_dump(exclude_none=True) | {"node": name}
            return opened.enter_context(harness.daemon(ready, beside=name, cluster=section))

        single, owner, other = (
            opened.enter_context(harness.daemon(ready=2)),
            node("owner", 2),
            node("other", 0),
        )
        other.client._transport.send(raw("drain"))
        _claims(harness, single, owner, other)
        _cells(harness, owner, other)

        def claim(count: int) -> None:
            for _ in range(count):
                check(owner.client.run_code(CELL).value, ANSWER)
            owner.settle()

        def report(count: int) -> None:
            uvloop.run(_send_reports(shared, count))
            check(len(other.client.status()["cluster"]["nodes"]), 3)

        _cost(
            harness,
            {"A node's CPU for a sandbox, from restore to removal": owner.pid},
            harness.size(100, 1),
            claim,
        )
        readers = {
            "A node's CPU to hear a report": other.pid,
            "NATS's CPU for a report to 3 readers": nats_pid,
        }
        _cost(harness, readers, harness.size(5000, 10), report)


def _claims(harness: Harness, single: Daemon, owner: Daemon, other: Daemon) -> None:
    def claim_ms(daemon: Daemon) -> float:
        for each in (single, owner):
            each.settle()
        return one_shot_ms(daemon, IDLE_S)

    measures = {
        "Create + first cell, on a node of a cluster": partial(claim_ms, owner),
        "the same on a single host": partial(claim_ms, single),
        "Create + first cell, passed to another node": partial(claim_ms, other),
    }
    local, alone, passed = harness.sample_in_turn(harness.size(50, 1), measures)
    harness.results.figures += [Figure(local, alone, [Goal("at most", 1.1)]), Figure(passed, alone)]


def _cells(harness: Harness, owner: Daemon, other: Daemon) -> None:
    with owner.client.create() as near:
        far, count = other.client.get(near.id), harness.size(1000, 5)
        owner.settle()
        measures = {
            "A cell through another node": lambda: timed_ms(lambda: far.run_code(CELL).value, ANSWER),
            "the same on the sandbox's node": lambda: timed_ms(lambda: near.run_code(CELL).value, ANSWER),
        }
        forwarded, local = harness.sample_in_turn(count, measures)
        harness.results.figures.append(Figure(forwarded, local, [Goal("at most", 3)]))

        def call(count: int) -> None:
            for _ in range(count):
                check(far.run_code(CELL).value, ANSWER)

        nodes = {"A node's CPU to pass a cell on": other.pid, "A node's CPU to serve it": owner.pid}
        _cost(harness, nodes, 2 * count, call)


def _cost(harness: Harness, pids: Mapping[str, int], count: int, repeat: Callable[[int], None]) -> None:
    harness.progress.say("; ".join(pids))
    before = {name: cpu_s([pid]) for name, pid in pids.items()}
    repeat(count)
    for name, pid in pids.items():
        each_ms = 1000 * (cpu_s([pid]) - before[name]) / count
        harness.results.figures.append(Figure(Series(name, "ms", [each_ms]), None))


async def _send_reports(config: ClusterConfig, count: int) -> None:
    """Sends reports in the name of a node that has stopped, so that nobody tries to reach it."""
    nats = NatsConnection(config, Secret(Path(config.secret_file).read_text(), config.name))
    table = KvMirror(nats, "nodes", mirrored=False)
    nats.first_try = asyncio.get_running_loop().create_future()
    connection = asyncio.create_task(nats.stay_connected())
    pool = PoolReport(ready=1, waiting=0, has_room=True, runtime="gvisor", snapshot=None)
    report = Report(tag="0" * 8, name="bench", address="127.0.0.1:0", time=time.time(), state="stopped")
    report.pools = {"python": pool}
    report.tenants = {f"tenant-{number}": TenantUsage(1, 512, 0) for number in range(_TENANTS)}
    try:
        await nats.first_try
        for _ in range(count):
            await table.put(f"report.{report.tag}", report.model_dump())
    finally:
        connection.cancel()
        await asyncio.wait([connection])


@contextmanager
def _nats(program: str, directory: Path) -> Iterator[tuple[str, int]]:
    """Runs a NATS server, and yields its URL and its pid."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    argv = [program, "-js", "-a", host, "-p", str(port), "-sd", str(directory)]
    with running(argv, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(ConnectionError):
                socket.create_connection((host, port)).close()
                break
            time.sleep(0.02)
        else:
            raise HostError(f"The benchmark's NATS server did not start. Try `{' '.join(argv)}`.")
        yield f"nats://{host}:{port}", process.pid
