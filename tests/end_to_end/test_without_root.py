"""An ordinary user's own daemon, on the images that root has set up."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.assets import CHECKOUT
from tests.support.daemon import VMPOOL, leftovers, processes_naming, settings_for, wait_until
from tests.support.guest import error_of, output_of, value_of
from tests.support.saved import furnish, has_its_state
from vmpool import Client
from vmpool.config.writing import as_toml
from vmpool.host.cgroups import Cgroup, Limits

UID = 54_321


def opening_up(stash):
    """Shell lines for a private mount namespace, since Python may lie where other users cannot read."""
    lines, opened = [], set()
    for number, wanted in enumerate({Path(sys.base_prefix).resolve(), Path(sys.prefix).resolve(), CHECKOUT}):
        closed = [parent for parent in wanted.parents if not parent.stat().st_mode & 0o001]
        if closed:
            kept, place = stash / str(number), shlex.quote(str(wanted))
            lines.insert(0, f"mkdir -p {kept} && mount --bind {place} {kept}")
            lines += [f"mount -t tmpfs -o mode=755 none {shlex.quote(str(closed[-1]))}"] * (
                closed[-1] not in opened
            )
            lines.append(f"mkdir -p {place} && mount --bind {kept} {place}")
            opened.add(closed[-1])
    return lines


class User:
    def __init__(self, home):
        self.home = home
        self.state = home / ".local/state/vmpool"
        self.url = f"unix://{self.state}/vmpool.sock"
        self.group = None

    def configure(self, **sections):
        file = self.home / ".config/vmpool/vmpool.toml"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(as_toml(settings_for("auto", **sections)))

    def delegate(self):
        self.group = Cgroup.named(f"vmpool-test-user-{os.getpid()}")
        self.group.create(Limits(4096, os.cpu_count(), 10_000))
        subprocess.run(["chown", "-R", str(UID), *self.group.directories], check=True)

    def cli(self, *arguments):
        # Under version 2, a daemon moves its group's processes into a leaf.
        groups = [Path(file).parent for file in (self.group.procs_files if self.group else ())]
        joining = [f"echo $$ >{next(group.glob('vmpool-own'), group)}/cgroup.procs" for group in groups]
        script = " && ".join([*joining, *opening_up(self.home / "stash"), 'exec "$@"'])
        as_user = ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"]
        inherited = {
            name: os.environ[name] for name in ("VMPOOL_CACHE", "VMPOOL_TIME_SCALE") if name in os.environ
        }
        return subprocess.run(
            ["unshare", "--mount", "sh", "-c", script, "sh", *as_user, *VMPOOL, *arguments],
            env={"HOME": str(self.home), "PATH": "/usr/bin:/bin", **inherited},
            cwd=self.home,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )

    def records(self):
        return {
            file.parent.name: json.loads(file.read_text())
            for file in self.state.glob("machines/*/machine.json")
        }


@pytest.fixture
def user():
    made = User(Path(tempfile.mkdtemp()))
    os.chown(made.home, UID, UID)
    yield made
    machines = made.records()
    made.cli("stop")
    try:
        assert leftovers(made.state, machines) == processes_naming(made.state) == []
        assert "Traceback" not in (made.state / "daemon.log").read_text()
    finally:
        if made.group:
            for directory in made.group.directories:
                for child in Path(directory).glob("vmpool-*"):
                    child.rmdir()
            made.group.remove()
        shutil.rmtree(made.home)


def test_with_no_cgroup_and_no_consent_the_daemon_refuses_and_names_both(user):
    done = user.cli("run", "-c", "1")
    assert "Delegate=yes" in done.stderr
    assert "gvisor.without_limits = true" in done.stderr
    assert user.cli("doctor").returncode == 1


@pytest.mark.parametrize("way", ["delegated", "without limits"])
def test_a_user_runs_saves_and_keeps_sandboxes(user, way):
    user.configure(gvisor={"without_limits": way != "delegated"})
    if way == "delegated":
        user.delegate()
    done = user.cli("run", "-c", "6 * 7")
    assert done.stdout == "42\n", done.stderr
    assert user.cli("doctor").returncode == 0
    assert user.cli("token", "create", "own").stdout.startswith("vmp_")
    with Client(user.url) as client:
        state, box = client.status(), client.create()
        assert (Path(f"/proc/{state['pid']}/task").stat().st_uid, box.runtime) == (UID, "gvisor")
        assert {bool(record["cgroups"]) for record in user.records().values()} == {way == "delegated"}
        assert error_of(box, "held = []\nwhile True: held.append(b'm' * 20_000_000)").kind == "out_of_memory"
        assert "No space left" in box.run_command("head -c 600M /dev/zero >large; rm large").stderr
        assert output_of(box, "id -un", user="root") + output_of(box, "id -un") == "root\nuser\n"
        assert box.run_command("curl -sf http://a.test/").denied == ["a.test"]
        furnish(box)
        assert has_its_state(box.fork()[0])
        box.pause()
        assert has_its_state(box)
        os.kill(state["pid"], 9)
        wait_until(lambda: user.cli("run", "-c", "1").stdout == "1\n")
        assert has_its_state(box)
        assert value_of(client, "6 * 7") == "42"
