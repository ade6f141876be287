"""A time-out, a cancellation or a dropped client stops the work, and not just the wait."""

import asyncio
import subprocess
import sys

import pytest

from tests.support.daemon import wait_until
from tests.support.guest import error_of, output_of, running, value_of
from vmpool import AsyncClient
from vmpool.deadlines import SCALE

LOOP = 'print("begun")\nwhile True: pass'
SHORT_S = 0.4 * SCALE


@pytest.mark.lab
def test_a_time_out_interrupts_the_cell_and_keeps_variables(box):
    box.run_code("kept = 41")
    cell = box.run_code(LOOP, timeout_s=SHORT_S)
    assert (cell.stdout, cell.error.kind, cell.error.state_lost) == ("begun\n", "timeout", False)
    assert f"timed out after {SHORT_S:g} s" in cell.error.message
    assert value_of(box, "kept + 1") == "42"


@pytest.mark.slow
def test_a_time_out_reaches_every_kind_of_wait(box):
    box.run_code("import asyncio, os, re, subprocess, threading, time; kept = 41")
    for code in [
        "time.sleep(600)",
        "await asyncio.sleep(600)",
        "asyncio.run(asyncio.sleep(600))",
        "threading.Event().wait()",
        "os.system('sleep 600')",
        "subprocess.run(['setsid', '-w', 'sleep', '600'])",
        "!sleep 600",
        "re.match('(a+)+$', 'a' * 60 + 'b')",
        "while True: print('x' * 1000)",
        "try: time.sleep(600)\nexcept KeyboardInterrupt: time.sleep(600)",
        "class Slow:\n    def __repr__(self): time.sleep(600)\nSlow()",
    ]:
        error = error_of(box, code, timeout_s=SHORT_S / 2, max_output_bytes=1000)
        assert (error.kind, error.state_lost) == ("timeout", False), code
    assert value_of(box, "kept + 1") == "42"
    assert not running(box, "sleep")


@pytest.mark.slow
@pytest.mark.parametrize(
    "deaf",
    [
        f"import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); {LOOP}",
        "print('begun'); sum(range(10 ** 14))",
        "print('begun'); import os, signal; os.kill(os.getpid(), signal.SIGSTOP)",
    ],
)
def test_a_cell_that_cannot_be_interrupted_costs_its_interpreter(box, deaf):
    box.run_code("kept = 41")
    cell = box.run_code(deaf, timeout_s=SHORT_S)
    assert (cell.stdout, cell.error.kind, cell.error.state_lost) == ("begun\n", "timeout", True)
    assert "variables are lost" in cell.error.message
    assert value_of(box, "'kept' in dir()") == "False"


def test_a_time_out_spares_what_earlier_cells_started(box):
    box.run_code("import subprocess; server = subprocess.Popen(['sleep', '600'])")
    assert (
        error_of(box, "subprocess.run('sleep 600 & sleep 600', shell=True)", timeout_s=SHORT_S).kind
        == "timeout"
    )
    wait_until(lambda: running(box, "sleep") == 1)
    assert value_of(box, "server.poll() is None") == "True"


async def test_a_cancelled_call_frees_the_interpreter(daemon):
    async with AsyncClient(daemon.url) as client, await client.create() as box:
        await box.run_code("kept = 41")
        begun = asyncio.Event()
        call = asyncio.create_task(box.run_code(LOOP, timeout_s=3600, on_output=lambda *_: begun.set()))
        await begun.wait()
        call.cancel()
        assert (await box.run_code("kept + 1")).value == "42"


def test_a_client_that_dies_frees_the_interpreter(daemon, box):
    box.run_code("kept = 41")
    call = (
        f"vmpool.Client({daemon.url!r}).get({box.id!r})"
        f".run_code({LOOP!r}, timeout_s=3600, on_output=lambda *_: os._exit(7))"
    )
    assert subprocess.run([sys.executable, "-c", f"import os, vmpool; {call}"]).returncode == 7
    assert value_of(box, "kept + 1") == "42"


def test_a_time_out_ends_the_whole_tree_of_a_command(box):
    script = "echo begun; trap '' TERM INT HUP; (setsid sleep 600 &); env -i nohup sleep 600 & sleep 600"
    done = box.run_command(script, timeout_s=SHORT_S)
    assert (done.stdout, done.timed_out, done.out_of_memory) == ("begun\n", True, False)
    assert "all its processes were ended" in done.notes[0]
    wait_until(lambda: not running(box, "sleep"))


def test_a_failing_callback_stops_the_command(box):
    with pytest.raises(ZeroDivisionError):
        box.run_command("sleep 600 & echo begun; wait", timeout_s=3600, on_output=lambda *_: 1 / 0)
    wait_until(lambda: not running(box, "sleep"))


def test_user_code_cannot_end_the_agent(box):
    box.run_command("kill -9 -1")
    box.run_command("kill -TERM 1; kill -INT 1; kill -HUP 1; kill -USR1 1; pkill -9 -f pytho[n]", user="root")
    box.run_command("rm -rf /usr/lib/python3* /etc/passwd", user="root")
    assert output_of(box, "echo alive") == "alive\n"
