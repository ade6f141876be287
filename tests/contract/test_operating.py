"""Reload, drain, a stop that saves, and a new runtime under a running daemon."""

import json
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest

from tests.support.assets import firecracker_settings, runsc
from tests.support.daemon import settings_for, wait_until
from tests.support.guest import output_of, value_of
from tests.support.saved import furnish, has_its_state
from vmpool import AtCapacity, BadRequest
from vmpool.config import Config
from vmpool.runtimes.firecracker.release import find_firecracker

pytestmark = pytest.mark.slow

LISTENING = {"listen": "127.0.0.1:0"}


def readiness(daemon):
    answer = httpx2.get(daemon.http("/readyz"), trust_env=False)
    return answer.status_code, answer.text


def test_a_reload_changes_pools_and_limits_and_drops_nothing(make_daemon, runtime):
    daemon = make_daemon({"default": {}, "old": {}}).start()
    with daemon.client() as client, ThreadPoolExecutor() as threads:
        box, orphan = client.create(), client.create("old")
        call = threads.submit(output_of, box, "until [ -e go ]; do sleep 0.02; done; echo done")
        pools = {"default": {"min_ready": 2}, "new": {"sudo": True}}
        done = daemon.reconfigure(settings_for(runtime, pools, limits={"max_sandboxes": 3}, server=LISTENING))
        assert done.stdout.splitlines() == [
            "These pools have new clones: new.",
            "A change to these takes a restart: server.listen.",
        ]
        wait_until(lambda: daemon.pool()["ready"] == 2)
        assert output_of(client.create("new"), "sudo id -un") == "root\n"
        with pytest.raises(AtCapacity, match="room for 3 sandboxes"):
            client.create()
        with pytest.raises(BadRequest, match="no pool `old`"):
            client.create("old")
        assert value_of(orphan, "6 * 7") == "42"
        orphan.kill()
        assert daemon.reconfigure(settings_for(runtime, {"default": {"sudo": True}})).returncode == 0
        assert output_of(client.create(), "sudo id -un") == "root\n"
        box.write_file("go", "")
        assert call.result() == "done\n"


def test_a_reload_that_fails_anywhere_changes_nothing(make_daemon, runtime):
    daemon = make_daemon().start()
    good = {"default": {"sudo": True}, "fine": {}}
    secret = {"secrets": {"key": {"hosts": ["a.test"], "value_file": "/nowhere"}}}
    for settings, problem in (
        (settings_for(runtime, good | {"bad": {"memory_mb": 1}}), "memory_mb is not a known key"),
        (settings_for(runtime, good | {"bad": {"template": "missing"}}), "no template `missing`"),
        (settings_for(runtime, good | {"bad": {"snapshot": "missing"}}), "no such snapshot"),
        (settings_for(runtime, {"bad": {"allow": ["a.test"], "secrets": ["key"]}}, **secret), "value_file"),
    ):
        settings["limits"]["max_sandboxes"] = 1
        done = daemon.reconfigure(settings)
        assert (done.returncode, problem in done.stderr) == (1, True), done.stderr
    daemon.config.write_text("[pools")
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "is not valid TOML" in daemon.log())
    with daemon.client() as client:
        assert list(client.status()["pools"]) == ["default"]
        assert all(client.create().run_command("sudo true").exit_code for _ in range(2))
    wait_until(lambda: daemon.pool()["settled"])
    assert len(daemon.machines()) == 2 + daemon.pool()["ready"] + 1


def test_a_drain_takes_nothing_new_and_waits_for_the_rest(make_daemon):
    daemon = make_daemon(server=LISTENING).start()
    with daemon.client() as client, ThreadPoolExecutor() as threads:
        box, paused = client.create(), client.create()
        paused.pause()
        assert readiness(daemon) == (200, "ok\n")
        late = daemon.cli("drain", "--timeout", "0.1")
        assert (late.returncode, "1 sandboxes still run" in late.stderr) == (1, True)
        assert readiness(daemon) == (503, "draining\n")
        for attempt in (client.create, lambda: client.run_code("1"), box.fork, paused.resume):
            with pytest.raises(AtCapacity, match="draining") as refused:
                attempt()
            assert (refused.value.reason, refused.value.retry_after_s) == ("draining", 5)
        waiting = threads.submit(daemon.cli, "drain")
        assert value_of(box, "6 * 7") == "42"
        assert not waiting.done()
        box.kill()
        assert waiting.result().returncode == 0
        daemon.cli("drain", "--cancel")
        assert (readiness(daemon)[0], value_of(paused, "1")) == (200, "1")


def test_a_stop_can_pause_everything_and_does_not_stop_if_it_cannot(make_daemon):
    daemon = make_daemon(quota={"max_stored_mib": 0}).start()
    with daemon.client() as client:
        boxes = [client.create(), client.create()]
        for box in boxes:
            furnish(box)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", daemon.home / "saved"], check=True)
        try:
            refused = daemon.cli("stop", "--pause")
        finally:
            subprocess.run(["umount", "--lazy", daemon.home / "saved"], check=True)
        assert "not stopped, since 2 sandboxes could not be paused" in refused.stderr
        assert value_of(client, "1") == "1"
        assert daemon.cli("stop", "--pause").returncode == 0
        assert (daemon.process.wait(), daemon.machines()) == (0, set())
        daemon.start()
        assert [found.paused for found in client.list()] == [True, True]
        assert all(map(has_its_state, boxes))


def test_a_replaced_runtime_rolls_the_pool_and_older_sandboxes_keep_theirs(make_daemon, runtime, tmp_path):
    if runtime == "gvisor":
        original, more = runsc(), {}
    else:
        settings = Config.model_validate({"firecracker": firecracker_settings()})
        original, jailer = find_firecracker(settings)
        more = {"jailer": str(jailer)}
    program = Path(shutil.copy(original, tmp_path))
    daemon = make_daemon(**{runtime: {"binary": str(program), **more}}).start()

    def program_of(box):
        (part,) = (
            part
            for part in daemon.record_of(box)["origin"]["parts"].values()
            if part["source"] == str(program)
        )
        return part["key"]

    with daemon.client() as client:
        old = client.create()
        furnish(old)
        assert old.versions[runtime] == daemon.pool()["runtime_version"]
        assert set(old.versions) == {runtime, "agent", "image", *["kernel"] * (runtime == "firecracker")}
        assert "unknown" not in old.versions.values()
        program.write_text("#!/bin/sh\n")
        assert f"is not {program.name}" in wait_until(lambda: daemon.pool()["roll_error"])
        assert [value_of(client, "6 * 7") for _ in range(3)] == ["42"] * 3
        shutil.copy(original, program)
        wait_until(lambda: not daemon.pool()["roll_error"], 60)
        assert program_of(client.create()) != program_of(old)
        assert old.snapshot("before").versions == old.versions
        old.pause()
        assert has_its_state(old)
        assert json.loads(daemon.cli("ls", "--json").stdout)[0]["versions"] == old.versions
