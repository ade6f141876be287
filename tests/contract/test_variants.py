"""Sandboxes of another template or size than their pool's, and the disk that they take."""

import json
import subprocess

import e2b
import pytest

from tests.support.daemon import MEMORY_MIB, wait_until
from tests.support.e2b import settings_of
from tests.support.guest import output_of
from tests.support.images import build
from vmpool import BadRequest

pytestmark = pytest.mark.slow

POOL = {
    "template": "small",
    "templates": ["task-*"],
    "min_ready": 0,
    "max_vcpus": 2,
    "max_memory_mib": 2048,
    "max_disk_mib": 2048,
}


@pytest.fixture
def own(make_daemon, add_small_template):
    daemon = make_daemon({"default": POOL}, server={"listen": "127.0.0.1:0"})
    add_small_template(daemon.home)
    return daemon.start()


def build_task(daemon, directory, name, text):
    (directory / "Containerfile").write_text(f"FROM template://small\nRUN echo {text} >/task")
    build(daemon, "-f", directory / "Containerfile", name=name)


def df(daemon):
    # A file can gain a block when it is written back.
    subprocess.run(
        ["find", daemon.home, "-xdev", "-type", "f", "-exec", "sync", "{}", "+"], capture_output=True
    )
    return {row["kind"]: row for row in json.loads(daemon.cli("df", "--json").stdout)}


def du(daemon):
    return int(subprocess.check_output(["du", "-sx", "--block-size=1", daemon.home]).split()[0])


def test_a_tenant_starts_a_template_at_its_own_size_and_keeps_it_when_the_template_goes(own, tmp_path):
    build_task(own, tmp_path, "task-1", "first")
    with own.remote(own.token("--tenant", "lab")) as client:
        box = client.create(template="task-1", vcpus=2, memory_mib=2048, disk_mib=32)
        assert (box.template, box.vcpus, box.memory_mib, box.disk_mib) == ("task-1", 2, 2048, 32)
        assert output_of(box, "cat /task; echo mine >/kept") == "first\n"
        seen = output_of(box, "busybox nproc; busybox grep MemTotal /proc/meminfo").split()
        assert (seen[0], int(seen[2]) > 1900 << 10) == ("2", True)
        assert box.run_command("busybox head -c 40000000 /dev/zero >/big || ! rm /big").exit_code == 1
        assert own.cli("template", "remove", "task-1").returncode == 0
        with pytest.raises(BadRequest, match="has no template `task-1`"):
            client.create(template="task-1", vcpus=2, memory_mib=2048, disk_mib=32)
        for _ in range(2):
            assert own.cli("prune").returncode == 0
            box.pause()
        assert df(own)["variants' snapshots"]["count"] == 0
        assert output_of(box, "cat /task /kept") == "first\nmine\n"


@pytest.mark.gvisor
def test_e2b_and_the_command_line_name_templates_and_sizes(own, tmp_path, monkeypatch):
    build_task(own, tmp_path, "task-1", "first")
    made = own.cli("create", "--template=task-1", f"--memory-mib={MEMORY_MIB + 1}")
    assert own.cli("exec", made.stdout.strip(), "cat /task").stdout == "first\n"
    assert "pools.default.max_vcpus" in own.cli("create", "--vcpus=3").stderr
    for name, value in settings_of(own, own.token()).items():
        monkeypatch.setenv(name, value)
    assert [e2b.Template.exists(name) for name in ("task-1", "task-2", "docker")] == [True, False, False]
    assert e2b.Sandbox.create("task-1").files.read("/task") == "first\n"
    with pytest.raises(e2b.SandboxException, match="no template `docker`"):
        e2b.Sandbox.create("docker")


@pytest.mark.gvisor
@pytest.mark.parametrize("daemon_runs", [True, False])
def test_df_accounts_for_every_byte_and_prune_frees_only_caches(own, tmp_path, daemon_runs):
    with own.client() as client:
        paused = client.create()
        paused.write_file("/kept", "mine")
        paused.snapshot("saved")
        paused.pause()
        wait_until(lambda: own.pool()["settled"])
        before = df(own)
        for number in range(2):
            build_task(own, tmp_path, f"task-{number}", number)
            client.create(template=f"task-{number}").kill()
            own.cli("template", "remove", f"task-{number}")
    wait_until(lambda: own.pool()["settled"])
    if not daemon_runs:
        assert own.cli("stop").returncode == 0
        assert sum(row["bytes"] for row in df(own).values()) == du(own)
    caches = {kind: row for kind, row in df(own).items() if row["is_cache"]}
    assert [row["count"] for row in caches.values()] == [2, 2]
    assert own.cli("prune").stdout.startswith("Freed ")
    after = df(own)
    assert [after[kind]["bytes"] for kind in caches] == [0, 0]
    for kind in ("paused sandboxes", "snapshots", "templates", "pools' snapshots"):
        assert (after[kind], after[kind]["count"]) == (before[kind], 1)
    assert "total" in own.cli("df").stdout
    with (own if daemon_runs else own.start()).client() as client:
        assert client.get(paused.id).read_file("/kept") == b"mine"
        assert client.create(snapshot="saved").read_file("/kept") == b"mine"


@pytest.mark.gvisor
def test_prune_gives_back_all_that_a_tenants_removed_builds_took(own):
    with own.remote(own.token("--tenant", "lab", "--allow-build")) as client:
        wait_until(lambda: own.pool()["settled"])
        before = du(own)
        for number in range(3):
            text = "FROM scratch\nCOPY --from=template://small /bin /bin\n"
            client.build_template("own", f"{text}RUN busybox head -c 4000000 /dev/urandom >/noise-{number}")
            client.create(template="own").kill()
            client.remove_template("own")
    wait_until(lambda: own.pool()["settled"])
    assert du(own) > 1.1 * before
    assert own.cli("prune").returncode == 0
    assert du(own) <= 1.01 * before
