"""What `vmpool doctor` makes of hosts and versions that this one is not."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from vmpool.admin import doctor, host_checks
from vmpool.errors import HostError
from vmpool.host.user_namespaces import explain_refusal
from vmpool.images.cache import Artifact
from vmpool.runtimes.firecracker import host_checks as kvm_checks
from vmpool.runtimes.firecracker import release as firecracker_release
from vmpool.runtimes.gvisor import release as gvisor_release

QUIET = SimpleNamespace(say=lambda _: None, tick=lambda _: None)


def problems(top, files, release="6.12.94", machine="x86_64"):
    for name, text in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(text)
    checks = [*host_checks.for_any_runtime(top), *kvm_checks.for_kvm(release, "#1", machine, top)]
    return {name: problem for name, _, problem in checks if problem}


def test_each_risky_setting_is_found_and_a_sound_host_has_none(tmp_path):
    found = problems(
        tmp_path,
        {
            "sys/devices/system/cpu/smt/active": "1\n",
            "sys/devices/system/cpu/vulnerabilities/mds": "Vulnerable: no microcode\n",
            "sys/kernel/mm/ksm/run": "1\n",
            "sys/module/kvm_amd/parameters/nested": "1\n",
            "proc/swaps": "Filename\n/swap file 1 0 -2\n",
            "proc/cmdline": "console=ttyS0\n",
        },
    )
    assert set(found) == {"smt", "cpu", "ksm", "swap", "host kernel", "kvm speed", "cgroup speed", "console"}
    assert all(". " in problem for problem in found.values())
    assert "open to mds." in found["cpu"]
    assert "cgroup_favordynmods=true" in found["kvm speed"]
    sound = {
        "sys/devices/system/cpu/smt/active": "0\n",
        "sys/devices/system/cpu/vulnerabilities/mds": "Mitigation: Clear CPU buffers; SMT vulnerable\n",
        "sys/kernel/mm/ksm/run": "0\n",
        "sys/module/kvm_amd/parameters/nested": "0\n",
        "sys/fs/cgroup/cgroup.controllers": "",
        "proc/mounts": "cgroup2 /sys/fs/cgroup cgroup2 rw,favordynmods 0 0\n",
        "proc/swaps": "Filename\n",
        "proc/cmdline": "console=ttyS0 quiet\n",
    }
    assert problems(tmp_path, sound) == {}


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_favordynmods_is_advised_even_without_kvms_huge_page_worker(tmp_path, machine):
    files = {"sys/module/kvm/parameters/nx_huge_pages": "never\n", "sys/fs/cgroup/cgroup.controllers": ""}
    assert "remount,favordynmods" in problems(tmp_path, files, machine=machine)["kvm speed"]
    assert "kvm speed" not in problems(tmp_path, files, "5.15.0-130-generic", machine)


@pytest.mark.parametrize(
    ("release", "is_slow"), [("6.8.0-45", False), ("6.17.9", False), ("6.18.1", True), ("7.0", True)]
)
def test_a_host_kernel_with_slow_restores_is_named(tmp_path, release, is_slow):
    assert ("20 to 50 ms" in problems(tmp_path, {}, release).get("restore speed", "")) == is_slow


def test_the_reflink_check_agrees_with_cp_and_leaves_nothing(tmp_path):
    problem = kvm_checks.reflinks(tmp_path / "state/not/made")[2]
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "disk").write_text("blocks")
    copied = subprocess.run(["cp", "--reflink=always", "disk", "copy"], cwd=tmp_path, capture_output=True)
    assert (problem is None) == (copied.returncode == 0)


def test_a_state_directory_without_reflinks_is_named(tmp_path):
    check = f"from vmpool.runtimes.firecracker.host_checks import *; print(reflinks(Path('{tmp_path}'))[2])"
    on_tmpfs = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs none {tmp_path} && exec "$@"', "sh"]
    said = subprocess.check_output([*on_tmpfs, sys.executable, "-c", check], text=True)
    assert f"{tmp_path} has no reflinks" in said


def test_apparmors_ban_on_user_namespaces_is_named_only_where_it_is_on(tmp_path):
    (tmp_path / "kernel").mkdir()
    switch = tmp_path / "kernel/apparmor_restrict_unprivileged_userns"
    switch.write_text("1\n")
    cause, _, remedy = explain_refusal("not permitted", tmp_path).partition(". ")
    assert "kernel.apparmor_restrict_unprivileged_userns=1" in cause
    assert "sysctl kernel.apparmor_restrict_unprivileged_userns=0" in remedy
    switch.write_text("0\n")
    assert "cannot make one (not permitted)" in explain_refusal("not permitted", tmp_path)


@pytest.mark.parametrize(
    ("release", "build", "remedy"),
    [
        ("6.12.94-1", "#1", "6.12.95 or later"),
        ("6.12.95", "#1", None),
        ("6.1.0-50-amd64", "#1 SMP Debian 6.1.176-1 (2026-06-01)", "6.1.177 or later"),
        ("6.1.0-51-amd64", "#1 SMP Debian 6.1.177-1 (2026-07-10)", None),
        ("6.8.0-45-generic", "#45-Ubuntu", "a current long-term release"),
        ("7.2", "#1", None),
    ],
)
def test_a_host_kernel_with_the_kvm_hole_is_named(release, build, remedy):
    warning = kvm_checks.kernel_advisory(release, build)
    assert remedy in warning if remedy else warning is None


def test_runtimes_are_named_with_the_holes_that_their_version_has():
    for version, holes in (
        ((1, 12, 1), ["CVE-2026-1386"]),
        ((1, 13, 2), ["CVE-2026-5747"]),
        ((1, 14, 0), ["CVE-2026-1386", "CVE-2026-5747"]),
        ((1, 14, 4), []),
        ((1, 15, 0), ["CVE-2026-5747"]),
    ):
        assert [
            word for word in firecracker_release.advisory(version).split() if word.startswith("CVE")
        ] == holes
    assert firecracker_release.advisory((1, 17, 0)) is gvisor_release.advisory("release-20260817.0") is None
    assert "since 20240729" in gvisor_release.advisory("0.0~20240729.0")
    assert "since 20250101" in gvisor_release.advisory("release-20250101.0")
    assert "not an official release" in gvisor_release.advisory("VERSION_MISSING")


def test_a_runtime_that_others_can_replace_is_found(tmp_path):
    (tmp_path / "runsc").touch(0o755)
    assert host_checks.only_root_writes([tmp_path / "runsc"])[2] is None
    tmp_path.chmod(0o777)
    assert f"can change {tmp_path}." in host_checks.only_root_writes([tmp_path / "runsc"])[2]


def test_an_old_image_is_reported_and_a_refresh_builds_beside_it_or_not_at_all(tmp_path, monkeypatch):
    def fail(*_):
        raise HostError("no mirror")

    monkeypatch.setenv("VMPOOL_CACHE", str(tmp_path))
    artifact = Artifact("image", "key", "image")
    old = artifact.ensure(QUIET, lambda output, _: (output / "file").write_text("old"))
    os.utime(old, (0, old.stat().st_mtime - 45 * 86400))
    finding = doctor._examine_image("image", artifact.require)
    assert (finding.level, "45 days old" in finding.message, "--refresh" in finding.remedy) == (
        "warning",
        True,
        True,
    )
    artifact.outdate()
    with pytest.raises(HostError):
        artifact.ensure(QUIET, fail)
    assert artifact.require() == old
    new = artifact.ensure(QUIET, lambda output, _: (output / "file").write_text("new"))
    assert [(path / "file").read_text() for path in artifact.generations] == ["old", "new"]
    assert artifact.ensure(QUIET, fail) == new
    assert doctor._examine_image("image", artifact.require).level == "ok"
