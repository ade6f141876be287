"""With default settings, a sandbox's variables and files outlast whatever the daemon does by itself."""

import json
import os
import signal
import subprocess
import time

import pytest

from tests.support.daemon import processes_naming, wait_until
from tests.support.guest import value_of
from tests.support.mcp import ask, over_stdio
from tests.support.saved import furnish, has_its_state
from vmpool import SandboxGone
from vmpool.deadlines import SCALE

pytestmark = pytest.mark.slow

LAZY = {"default": {"min_ready": 0, "max_ready": 0}}


def succeeds(daemon, *command):
    done = daemon.cli(*command)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_work_outlasts_idling_but_a_busy_job_is_not_idle(client):
    with client.create(idle_timeout_s=SCALE) as box:
        furnish(box)
        job = box.start(f"end=$((SECONDS + {4 * SCALE:.0f})); while ((SECONDS < end)); do :; done")
        began = time.monotonic()
        wait_until(lambda: client.get(box.id).paused, 60)
        assert time.monotonic() - began > 3 * SCALE
        assert (job.read().exit_code, has_its_state(box)) == (0, True)
    with pytest.raises(SandboxGone, match="killed"):
        client.get(box.id)


def test_work_outlasts_a_restart_a_stop_and_sigterm_but_not_a_stop_that_kills(make_daemon):
    daemon = make_daemon(LAZY).start()
    with daemon.client() as client:
        box, paused = client.create(), client.create()
        furnish(box)
        paused.pause()
        machine = daemon.record_of(box)["pid"]
        succeeds(daemon, "restart")
        assert (has_its_state(box), daemon.record_of(box)["pid"]) == (True, machine)
        assert len(daemon.audit("daemon", outcome="started")) == 2
        for stop in (lambda: succeeds(daemon, "stop"), lambda: daemon.process.terminate()):
            stop()
            assert (daemon.process.wait(60 * SCALE), daemon.machines()) == (0, set())
            daemon.start()
            assert (client.get(box.id).paused, has_its_state(box)) == (True, True)
        succeeds(daemon, "stop", "--kill")
        daemon.process.wait()
        daemon.start()
        assert [found.id for found in client.list()] == [paused.id]


def test_a_restart_onto_a_broken_configuration_is_refused(make_daemon):
    daemon = make_daemon(LAZY).start()
    with daemon.editing_config() as settings:
        settings["limits"]["max_sandboxs"] = 1
    done = daemon.cli("restart")
    assert (done.returncode, "max_sandboxs" in done.stderr) == (1, True)
    assert daemon.cli("status").returncode == 0


def test_leaving_a_with_block_keeps_what_the_user_paused(client):
    with client.create() as box:
        furnish(box)
        box.pause()
    with client.get(box.id) as again:
        assert has_its_state(again)
    with pytest.raises(SandboxGone, match="killed"):
        client.get(box.id)


async def test_an_mcp_client_takes_its_sandbox_up_again_after_a_stop(make_daemon):
    daemon = make_daemon(LAZY).start()
    async with over_stdio(daemon) as mcp:
        await ask(mcp, "run_code", code="kept = 42")
        succeeds(daemon, "stop", "--pause")
        daemon.process.wait()
        daemon.start()
        assert await ask(mcp, "run_code", code="kept") == ["42"]
    wait_until(lambda: json.loads(succeeds(daemon, "ls", "--json")) == [])


async def test_the_sandbox_of_an_mcp_server_that_dies_is_paused(daemon, client):
    async with over_stdio(daemon) as mcp:
        await ask(mcp, "run_code", code="kept = 42")
        (box,) = client.list()
        (server,) = set(processes_naming("vmpool\0mcp")) & own_children()
        os.kill(server, signal.SIGKILL)
        wait_until(lambda: client.get(box.id).paused)
    assert value_of(box, "kept") == "42"
    box.kill()


def own_children():
    listed = subprocess.check_output(["pgrep", "--parent", str(os.getpid())])
    return set(map(int, listed.split()))
