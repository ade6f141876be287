"""What is kept of a machine's console, and how long a slow runtime is waited for."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from vmpool import deadlines
from vmpool.host import process
from vmpool.runtimes import machine as machine_module
from vmpool.runtimes.console import Console
from vmpool.runtimes.machine import Machine

GO_FRAMES = b"gvisor.dev/gvisor/runsc/container.New(0x1)\n\t/src/container.go:212 +0x1f\n"


@pytest.fixture
async def console(tmp_path):
    os.mkfifo(tmp_path / "console")
    with closing(Console(tmp_path / "console")) as opened:
        opened.print = lambda data: asyncio.to_thread((tmp_path / "console").write_bytes, data)
        yield opened


async def test_the_last_lines_are_kept_and_not_the_first(console):
    await console.print(b"".join(b"line %d\r\n" % number for number in range(20_000)))
    assert console.summary() == " | ".join(f"line {number}" for number in range(19_994, 20_000))
    assert len(console.transcript()) < 8192


async def test_a_panic_is_not_buried_by_the_stacks_that_follow_it(console):
    await console.print(b"noise\npanic: no anon directory\n\ngoroutine 1 [running]:\n" + GO_FRAMES * 3000)
    assert console.summary() == "panic: no anon directory | goroutine 1 [running]:"
    assert "container.go:212" in console.transcript()


async def test_a_forged_panic_hides_no_later_one_and_a_guests_bytes_stay_text(console):
    await console.print(b"panic: forged\n" + b"x" * 9000 + b"\nKernel panic - \x1b[2J\xff\n")
    assert console.summary() == r"Kernel panic - \x1b[2J\xff"
    console.clear()
    assert console.summary() == ""


@pytest.mark.parametrize(("work", "is_awaited"), [("pass", True), ("time.sleep(9)", False)])
async def test_a_save_is_awaited_past_its_deadline_only_while_the_runtime_is_busy(
    tmp_path, monkeypatch, work, is_awaited
):
    monkeypatch.setattr(deadlines, "RUNTIME_CALL_S", 0.1)
    monkeypatch.setattr(machine_module, "_LOOK_EVERY_S", 0.01)
    machine = Machine(tmp_path)
    machine.record = {"cgroups": [], "mark": str(tmp_path)}
    program = f"import time\nend = time.monotonic() + 1\nwhile time.monotonic() < end: {work}"
    child = subprocess.Popen([sys.executable, "-Sc", program, tmp_path])
    exited = process.watch_child(child)
    await machine.wait_while_busy(exited)
    assert exited.done() == is_awaited
    child.kill()
    await exited


async def test_the_exit_status_of_another_parents_child_is_read():
    # Its parent never reaps it.
    script = "sleep 600 & echo $!; exec sleep 600"
    with subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE) as parent:
        pid = int(parent.stdout.readline())
        while process.arguments_of(parent.pid)[:1] != [b"sleep"]:
            await asyncio.sleep(0.001)
        exited = process.watch_exit(pid)
        os.kill(pid, signal.SIGTERM)
        assert process.describe_exit(await exited) == "was killed by signal 15 (Terminated)"
        parent.kill()
