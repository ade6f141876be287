"""Evidence, which only an admin can resume or remove."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from tests.support.daemon import wait_until
from tests.support.guest import output_of, value_of
from tests.support.saved import furnish, has_its_state
from vmpool import NotAllowed, SandboxGone

pytestmark = pytest.mark.slow


def is_refused(attempt):
    with pytest.raises(SandboxGone, match="quarantined, because of a report") as gone:
        attempt()
    return gone.value.reason == "quarantined"


def test_a_quarantined_sandbox_is_saved_and_only_an_admin_can_resume_or_remove_it(make_daemon):
    daemon = make_daemon(quota={"max_stored_mib": 1000}, limits={"max_paused_s": 0.001}).start()
    token = daemon.token("--tenant", "shop", "--allow-list")
    with daemon.client(token) as client, daemon.client() as root, ThreadPoolExecutor() as threads:
        box, second, spared = (client.create(labels={"user": user}) for user in "aab")
        reset_network = partial(box.set_network, reset=True)
        furnish(box)
        running = threads.submit(box.run_command, "touch begun; tail -f begun")
        wait_until(lambda: "begun" in output_of(box, "ls"))
        assert "admin" in daemon.cli("quarantine", box.id, env=daemon.env | {"VMPOOL_TOKEN": token}).stderr
        assert daemon.cli("quarantine").returncode == 1
        done = daemon.cli("quarantine", "--tenant", "shop", "--label", "user=a", "--reason", "of a report")
        assert (set(done.stdout.split()), done.returncode) == ({box.id, second.id}, 0)
        assert is_refused(running.result)
        assert value_of(spared, "1") == "1"
        daemon.stop()
        daemon.start()
        for attempt in (box.kill, box.resume, box.fork, reset_network, lambda: box.read_file("file")):
            assert is_refused(attempt)
        assert is_refused(lambda: root.get(box.id).run_code("1"))
        assert [found["paused"] for found in json.loads(daemon.cli("ls", "--json").stdout)] == [True, True]
        for chosen in (("--tenant", "shop"), ("--label", "user=a")):
            assert daemon.cli("kill", *chosen).stderr.count("kept as evidence") == 2
        root.get(second.id).kill()
        root.get(box.id).resume()
        assert has_its_state(box)
        for attempt in (reset_network, lambda: box.url(8000)):
            with pytest.raises(NotAllowed, match="network was cut"):
                attempt()
        root.get(box.id).set_network(reset=True)
        assert box.url(8000)
        assert [found.id for found in client.list()] == [box.id]


@pytest.mark.parametrize("then", ["resume", "restart"])
def test_one_that_cannot_be_saved_is_frozen_and_not_lost(make_daemon, then):
    daemon = make_daemon().start()
    with daemon.client() as client:
        box = client.create()
        furnish(box)
        pid = daemon.record_of(box)["pid"]
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", daemon.home / "saved"], check=True)
        try:
            done = daemon.cli("quarantine", "--reason", "of a report", box.id)
        finally:
            subprocess.run(["umount", "--lazy", daemon.home / "saved"], check=True)
        assert (done.returncode, "frozen in memory" in done.stderr) == (1, True)
        assert Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"
        assert is_refused(lambda: box.run_code("1"))
        if then == "restart":
            daemon.leave()
            daemon.start()
            wait_until(lambda: client.get(box.id).paused)
        box.resume()
        assert has_its_state(box)
