"""Hosts that are not this one: another distribution, an old Python, and a sudo that replaces PATH."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.assets import CHECKOUT
from tests.support.daemon import VMPOOL
from vmpool.config import Config
from vmpool.host.programs import SEARCH_PATH
from vmpool.images import tools
from vmpool.runtimes.gvisor.release import find_runsc

BUILD_PROGRAMS = ("mmdebstrap", "mkfs.erofs", "skopeo", "umoci")


def test_fedora_is_told_to_use_a_bundle_and_runs_from_one(make_daemon, tmp_path):
    def on_fedora(*arguments):
        hidden = [Path(place, name) for place in SEARCH_PATH.split(":") for name in BUILD_PROGRAMS]
        mounts = [f"mount --bind /dev/null {shlex.quote(str(path))}" for path in hidden if path.exists()]
        script = " && ".join([*mounts, f"mount --bind {tmp_path}/os-release /etc/os-release", 'exec "$@"'])
        return subprocess.run(
            ["unshare", "--mount", "sh", "-c", script, "sh", *VMPOOL, *arguments],
            env=daemon.env | {"VMPOOL_CACHE": str(tmp_path / "cache")},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )

    (tmp_path / "os-release").write_text("ID=fedora\n")
    # The runtime is named, so that nothing is downloaded.
    daemon = make_daemon(gvisor={"binary": str(find_runsc(Config()))})
    assert "`vmpool template import bundle.tar`" in on_fedora("setup").stderr
    report = on_fedora("doctor", "--json").stdout
    remedies = {finding["check"]: finding["remedy"] for finding in json.loads(report)["findings"]}
    assert "`vmpool template import bundle.tar`" in remedies["programs for built-in images"]
    assert "`dnf install erofs-utils skopeo umoci`" in remedies["programs for your own templates"]
    assert "apt-get" not in report

    bundle = tmp_path / "bundle.tar"
    assert daemon.cli("template", "export", "python", "-o", bundle).returncode == 0
    done = on_fedora("template", "import", bundle)
    assert done.returncode == 0, done.stderr
    bundle.unlink()
    assert "bundle" in on_fedora("setup", "--refresh").stderr
    done = on_fedora("setup")
    assert done.returncode == 0, done.stderr
    try:
        assert on_fedora("run", "-c", "6 * 7").stdout == "42\n"
    finally:
        daemon.cli("stop")


def test_the_archive_keys_that_vmpool_carries_are_debians(box):
    keys = list(tools._DEBIAN_KEYS.glob("*.asc"))
    assert {f"debian-archive-{tools.SUITE}{part}-automatic" for part in ("", "-security")} <= {
        key.stem for key in keys
    }
    for key in keys:
        assert fingerprints(key.read_bytes()) == fingerprints(
            box.read_file(f"/etc/apt/trusted.gpg.d/{key.name}")
        )


def fingerprints(key):
    command = ["gpg", "--no-options", "--no-keyring", "--trust-model=always", "--with-colons", "--show-keys"]
    listing = subprocess.run(command, input=key, capture_output=True, check=True).stdout
    found = [line for line in listing.splitlines() if line.startswith(b"fpr:")]
    assert found
    return found


def write_program(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def python_of_version(path, version):
    """Stands for an interpreter that reports this version, at this path."""
    pretend = f"import sys; sys.version_info = {version}; sys.executable = '{path}'"
    write_program(path, f'exec {shlex.quote(sys.executable)} -c {shlex.quote(pretend)}"\n$2"')


@pytest.fixture
def python_after_sudo(tmp_path):
    """Runs the scripts' common start as a user, and gives what it prints of the Python that it chose."""
    script = tmp_path / "script"
    script.write_text(
        f'set -euo pipefail\nsource {shlex.quote(str(CHECKOUT))}/scripts/common.sh\necho "$FOUND_PYTHON"\n'
    )
    # As secure_path does. The user is root of a new namespace afterwards.
    write_program(tmp_path / "bin/sudo", 'shift; PATH=/usr/bin:/bin; exec unshare --map-root-user "$@"')

    def run(**variables):
        as_user = ["unshare", "--map-user=1000", "--map-group=1000", "bash", script]
        env = {"PATH": f"{tmp_path}/bin:/usr/bin:/bin", **variables}
        done = subprocess.run(as_user, env=env, capture_output=True, text=True)
        return done.stdout.strip() or done.stderr

    return run


def test_the_scripts_keep_the_callers_python_across_sudo(python_after_sudo, tmp_path):
    python_of_version(tmp_path / "bin/python3", (3, 12, 1, "final", 0))
    assert python_after_sudo() == f"{tmp_path}/bin/python3"
    assert python_after_sudo(PYTHON=sys.executable) == os.path.realpath(sys.executable)


@pytest.mark.parametrize("version", [(3, 10, 12, "final", 0), (3, 11, 0, "candidate", 1)])
def test_the_scripts_pass_over_a_python_that_is_too_old(python_after_sudo, tmp_path, version):
    python_of_version(tmp_path / "bin/python3", version)
    python_of_version(tmp_path / "bin/python3.14", (3, 14, 0, "final", 0))
    assert python_after_sudo() == f"{tmp_path}/bin/python3.14"
    assert "is not Python 3.11 or later" in python_after_sudo(PYTHON="python3")
