"""Pause and resume, and what a paused sandbox outlives."""

import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.assets import runsc
from tests.support.daemon import leftovers, wait_until
from tests.support.guest import output_of, value_of
from tests.support.saved import (
    directory_of,
    flip_a_bit,
    furnish,
    has_its_state,
    largest_file,
    rewrite_manifest,
)
from vmpool import CallInterrupted, DaemonUnavailable, HostError, NotAllowed, SandboxGone, paths
from vmpool.client.call import raw
from vmpool.deadlines import SCALE
from vmpool.saved.manifest import Manifest

pytestmark = pytest.mark.slow

LAZY = {"default": {"min_ready": 0, "max_ready": 0}}


@pytest.mark.lab
def test_a_paused_sandbox_has_no_machine_and_its_next_call_resumes_it(daemon, client, box):
    furnish(box)
    name, machine = output_of(box, "hostname"), daemon.record_of(box)["id"]
    expected = value_of(box, "import copy, random; copy.copy(random._inst).random()")
    for _ in range(2):
        box.pause()
    assert leftovers(daemon.home, [machine]) == []
    assert [(found.id, found.paused) for found in client.list()] == [(box.id, True)]
    assert (client.status()["paused"], client.status()["stored_bytes"] > 1 << 20) == (1, True)
    time.sleep(1.5)
    before = time.time()
    assert before - 1 < float(output_of(box, "date +%s.%N")) < time.time() + 1
    assert has_its_state(box)
    assert (output_of(box, "hostname"), value_of(box, "random.random()")) == (name, expected)
    assert (client.get(box.id).paused, client.status()["stored_bytes"]) == (False, 0)


@pytest.mark.parametrize("way", [pytest.param("pause", marks=pytest.mark.lab), "snapshot"])
def test_edits_and_running_calls_survive_round_after_round(client, way):
    box = client.create()
    box.start(f"n=0; while sleep {0.01 * SCALE}; do echo $((++n)); done")
    for count in range(1, 6):
        output_of(box, "echo round >>rounds.txt")
        if way == "pause":
            box.pause()
        else:
            with ThreadPoolExecutor() as threads:
                waiting = f"until rm go; do sleep {0.05 * SCALE}; done"
                call = threads.submit(output_of, box, f"echo $$ >pid; echo >>runs; {waiting}; wc -l <runs")
                wait_until(lambda box=box, count=count: box.run_command("wc -l <runs").stdout == f"{count}\n")
                box.snapshot("round")
                box.write_file("go", "")
                assert call.result() == f"{count}\n"
            box.kill()
            box = client.create(snapshot="round")
            client.remove_snapshot("round")
            box.run_command("kill $(cat pid)")
        assert output_of(box, "wc -l rounds.txt") == f"{count} rounds.txt\n"
    (job,) = box.jobs()
    printed = job.read().stdout.split()
    assert printed == [str(number + 1) for number in range(len(printed))]
    assert job.read(job.read().offset, wait_s=10 * SCALE).stdout
    box.kill()


def test_a_call_that_a_pause_cuts_is_told_so_and_its_work_goes_on_once(box):
    with ThreadPoolExecutor() as threads:
        call = threads.submit(
            box.run_command, "echo begun >>log; until test -e go; do sleep 0.05; done; echo end >>log"
        )
        wait_until(lambda: box.run_command("test -s log").exit_code == 0)
        box.pause()
        with pytest.raises(CallInterrupted, match="paused during this call"):
            call.result()
    box.write_file("go", "")
    wait_until(lambda: box.read_file("log") == b"begun\nend\n")


@pytest.mark.lab
def test_a_kill_that_races_a_pause_or_a_resume_wins_for_good(daemon, client):
    wait_until(lambda: daemon.pool()["settled"])
    delays = (0, 0.01, 0.03, 0.06, 0.1, 0.2) if SCALE == 1 else (0.5,)
    for racer, delay_s in [(racer, delay_s) for racer in ("resume", "pause") for delay_s in delays]:
        box = client.create()
        if racer == "resume":
            box.pause()
        with ThreadPoolExecutor() as threads:
            racing = [threads.submit(getattr(box, racer)) for _ in range(2)]
            time.sleep(delay_s)
            box.kill()
            assert all(isinstance(race.exception(), SandboxGone | None) for race in racing)
        with pytest.raises(SandboxGone) as gone:
            box.resume()
        assert gone.value.reason == "killed"
        assert client.list() == []
    wait_until(lambda: not any(daemon.home.glob("saved/*")))
    pools = client.status()["pools"]
    wait_until(lambda: len(daemon.machines()) <= sum(pool["target"] + 1 for pool in pools.values()))


def test_a_daemon_that_dies_in_mid_pause_leaves_the_sandbox_running_or_paused(make_daemon):
    daemon = make_daemon(LAZY).start()
    moments = {
        "saving": lambda: (
            any(daemon.home.glob("saved/transient-*/*")) or any(daemon.home.glob("machines/*/*/*/root/new-*"))
        ),
        "sealed": lambda: any(daemon.home.glob("saved/*/manifest*")),
        "published": lambda: any(daemon.home.glob("saved/sandbox-*")),
    }
    may_be_paused = {"saving": {False}, "sealed": {False, True}, "published": {True}}
    with daemon.client(reconnect_s=0) as client, ThreadPoolExecutor() as threads:
        box = client.create()
        furnish(box)
        for name in moments if SCALE == 1 else ["saving"]:
            pausing = threads.submit(box.pause)
            while not (moments[name]() or pausing.done()):
                time.sleep(0.0005 * SCALE)
            daemon.crash()
            assert isinstance(pausing.exception(), DaemonUnavailable | None)
            daemon.start()
            assert client.get(box.id).paused in may_be_paused[name]
            assert has_its_state(box)
            assert len(client.list()) == 1
            wait_until(lambda: not any(daemon.home.glob("saved/*")))


def test_a_paused_sandbox_outlives_a_stop_and_the_loss_of_all_that_it_was_made_from(
    make_daemon, tmp_path_factory
):
    """As after an upgrade and a reboot: the cache, the runtime's binary and every process are gone."""
    cache, program = tmp_path_factory.mktemp("cache"), tmp_path_factory.mktemp("bin") / "runsc"
    for entry in Path(paths.cache_dir()).iterdir():
        (cache / entry.name).symlink_to(entry)
    shutil.copy2(runsc(), program)
    daemon = make_daemon(LAZY, gvisor={"binary": str(program)})
    daemon.env["VMPOOL_CACHE"] = str(cache)
    with daemon.start().client() as client:
        box = client.create(max_lifetime_s=30 * SCALE)
        furnish(box)
        box.pause()
        daemon.stop()
        for gone in (cache, program.parent, daemon.home / "snapshots"):
            shutil.rmtree(gone)
        assert not any(path.is_symlink() for path in daemon.home.glob("kept/*/*"))
        daemon.env["VMPOOL_CACHE"] = paths.cache_dir()
        daemon.config.write_text(daemon.config.read_text().replace(str(program), str(runsc())))
        # It was paused for longer than its lifetime.
        directory = directory_of(daemon, box.id)
        lease = Manifest.read(directory).lease
        times = {key: getattr(lease, key) - 1e6 for key in ("created_at", "expires_at")}
        rewrite_manifest(directory, lease=replace(lease, **times), saved_at=time.time() - 1e6)
        daemon.start()
        assert has_its_state(box)
        assert has_its_state(box.fork()[0])


@pytest.mark.lab
def test_a_damaged_file_is_refused_by_name_and_kept(daemon, client, box):
    furnish(box)
    box.pause()
    file = largest_file(directory_of(daemon, box.id))
    flip_a_bit(file)
    with pytest.raises(HostError, match=f"{file} is damaged"):
        box.run_code("1")
    flip_a_bit(file)
    assert has_its_state(box)


def test_a_pause_onto_a_full_disk_or_past_the_quota_leaves_the_sandbox_running(make_daemon):
    daemon = make_daemon(LAZY, quota={"max_stored_mib": 1})
    with daemon.start().client() as client:
        box = client.create()
        furnish(box)
        for attempt in (box.pause, lambda: box.snapshot("large")):
            with pytest.raises(NotAllowed, match=r"quota of 1 MiB .* still running"):
                attempt()
            assert has_its_state(box)
        wait_until(lambda: not any(daemon.home.glob("saved/*")))
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", daemon.home / "saved"], check=True)
        try:
            for attempt in (box.pause, box.fork):
                with pytest.raises(HostError, match="the disk is full"):
                    attempt()
                assert has_its_state(box)
        finally:
            subprocess.run(["umount", "--lazy", daemon.home / "saved"], check=True)


def test_a_pool_can_pause_idle_sandboxes_and_an_operator_can_let_them_expire(make_daemon):
    daemon = make_daemon({"default": {"on_idle": "pause", "min_ready": 0}})
    with daemon.start().client() as client:
        box = client.create(idle_timeout_s=SCALE)
        value_of(box, "kept = 42")
        for _ in range(2):
            wait_until(lambda: client.get(box.id).paused, 60)
            assert "paused" in daemon.cli("ls").stdout
            assert value_of(box, "kept") == "42"
        box.pause()
        daemon.stop()
        daemon.config.write_text(
            daemon.config.read_text().replace("[limits]", "[limits]\nmax_paused_s = 0.001")
        )
        daemon.start()
        with pytest.raises(SandboxGone, match="was paused for more than"):
            box.resume()


def test_another_cpu_or_an_old_runtime_keeps_the_data_and_says_what_to_do(runtime, make_daemon):
    daemon = make_daemon(
        LAZY, **{runtime: {"min_version": "1.12" if runtime == "firecracker" else "20240101"}}
    )
    with (
        daemon.start().client() as client,
        daemon.client(daemon.cli("token", "create", "t").stdout.strip()) as tenant,
    ):
        moved, old = client.create(), tenant.create()
        for box in (moved, old):
            furnish(box)
            assert daemon.cli("pause", box.id).returncode == 0
        daemon.stop()
        rewrite_manifest(directory_of(daemon, moved.id), cpu={"model name": "Other 9000"})
        origin = Manifest.read(directory_of(daemon, old.id)).origin
        version = "1.9.0" if runtime == "firecracker" else "release-20231204.0"
        rewrite_manifest(directory_of(daemon, old.id), origin=replace(origin, runtime_version=version))
        daemon.start()
        with pytest.raises(HostError, match=r"another CPU \(Other 9000\).* Its data is kept") as refused:
            moved.resume()
        assert ("from_disk" in str(refused.value)) == (runtime == "firecracker")
        if runtime == "firecracker":
            moved.resume(from_disk=True)
            assert (moved.read_file("file"), moved.run_code("kept").error.name) == (b"mine\n", "NameError")
        else:
            with pytest.raises(HostError, match="cannot start from its disk"):
                moved.resume(from_disk=True)
        with pytest.raises(HostError, match=f"{version}, below this host's minimum"):
            old.resume()
        with pytest.raises(NotAllowed):
            tenant._transport.send(raw("resume", sandbox=old.id, accept_old_runtime=True))
        assert daemon.cli("resume", "--accept-old-runtime", old.id).returncode == 0
        assert has_its_state(old)
