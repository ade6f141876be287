"""How each runtime's processes are held on the host."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.daemon import MEMORY_MIB, VMPOOL
from tests.support.guest import output_of
from vmpool.host import cgroups
from vmpool.runtimes.firecracker import network

pytestmark = pytest.mark.lab


def status_of(process):
    lines = Path(process, "status").read_text().splitlines()
    return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}


def test_a_sandbox_runs_unprivileged_in_its_own_cgroup_and_namespaces(daemon, client, box):
    with client.create() as other:
        record, others = daemon.record_of(box), daemon.record_of(other)
        process = f"/proc/{record['pid']}"
        for kind in ("net", "mnt"):
            owners = (process, f"/proc/{others['pid']}", f"/proc/{daemon.process.pid}")
            assert len({os.readlink(f"{owner}/ns/{kind}") for owner in owners}) == 3
    status = status_of(process)
    assert "0" not in status["Uid"] + status["Gid"]
    assert status["Seccomp"] == ["2"]
    assert not Path(process, "root/etc/passwd").exists()
    pids, memory, cpu = map(Path, record["cgroups"])
    for group in (pids, memory, cpu):
        assert str(record["pid"]) in (group / "cgroup.procs").read_text().split()
    memory_file, cpu_file = (
        ("memory.max", "cpu.max") if cgroups.version() == 2 else ("memory.limit_in_bytes", "cpu.cfs_quota_us")
    )
    assert MEMORY_MIB < int((memory / memory_file).read_text()) >> 20 <= 3 * MEMORY_MIB
    assert 100_000 <= int((cpu / cpu_file).read_text().split()[0]) <= 150_000
    assert int((pids / "pids.max").read_text()) < 2000
    assert 0.75 * MEMORY_MIB < int(output_of(box, "free -m").split()[7]) <= MEMORY_MIB


@pytest.mark.firecracker
def test_microvms_share_memory_and_images_but_not_a_user_or_a_disk(daemon, client, box):
    with client.create() as other:
        processes = [Path(f"/proc/{daemon.record_of(sandbox)['pid']}") for sandbox in (box, other)]
        assert len({status_of(process)["Uid"][0] for process in processes}) == 2
        for name, count in (("memory", 1), ("template.erofs", 1), ("agent.erofs", 1), ("disk.ext4", 2)):
            assert len({(process / "root" / name).stat().st_ino for process in processes}) == count, name
        boot_ids = {sandbox.read_file("/proc/sys/kernel/random/boot_id") for sandbox in (box, other)}
        assert len(boot_ids) == 2
    maps = [line.split() for line in (processes[0] / "maps").read_text().splitlines()]
    assert {fields[1] for fields in maps if fields[-1].endswith("/memory")} == {"rw-p"}
    assert int(status_of(processes[0])["CapEff"][0], 16) == 0
    assert os.statvfs(processes[0] / "root/memory").f_flag & os.ST_RDONLY
    assert (processes[0] / "root/disk.ext4").stat().st_blocks * 512 < 32 << 20


@pytest.mark.firecracker
def test_a_microvm_pings_its_tap(daemon, box):
    def packets_at_the_tap():
        lines = Path(f"/proc/{daemon.record_of(box)['pid']}/net/dev").read_text().splitlines()
        return next(int(line.split()[2]) for line in lines if network.TAP_NAME in line)

    before = packets_at_the_tap()
    assert "1 received" in output_of(box, f"ping -c 1 -W 20 {network.TAP_ADDRESS}")
    assert packets_at_the_tap() > before


@pytest.mark.gvisor
def test_a_daemon_whose_runtime_could_not_drop_its_privileges_does_not_start(make_daemon):
    argv, env = ["setpriv", "--bounding-set=-setpcap", *VMPOOL, "serve"], make_daemon().env
    assert (
        "without CAP_SETPCAP"
        in subprocess.run(argv, env=env, capture_output=True, text=True, timeout=60).stderr
    )
