"""The service, from its installation to its removal, under a real systemd."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support.assets import runsc
from tests.support.daemon import VMPOOL, settings_for, share_snapshots, wait_until
from tests.support.systemd import Container
from vmpool.config.writing import as_toml
from vmpool.deadlines import SCALE

pytestmark = pytest.mark.slow

UNITS = [f"/etc/systemd/system/{name}.service" for name in ("vmpool", "vmpool-sandboxes")]
# The checkout may be a developer's.
INSTALL = ("service", "install", "--allow-writable-code")
CONFIG = "/etc/vmpool/vmpool.toml"
CELL = "import sys, vmpool; print(vmpool.Client().get(sys.argv[1]).run_code(sys.argv[2]).value)"


@pytest.fixture
def host(daemon, tmp_path):
    container = Container(tmp_path)
    try:
        share_snapshots(daemon.home, container.state)
        container.wait_for_boot()
        yield container
    finally:
        container.close()
        shutil.rmtree(container.state)


def configure(host, runtime, pools):
    pools = {name: {"min_ready": 0, **pool} for name, pool in pools.items()}
    # The runtime is named, so that nothing is downloaded.
    settings = settings_for(
        runtime, pools, gvisor={"binary": str(runsc())}, server={"accept_known_holes": True}
    )
    host.path(CONFIG).parent.mkdir(exist_ok=True)
    host.path(CONFIG).write_text(as_toml(settings))


def cell(host, box, code):
    return host.run(VMPOOL[0], "-c", CELL, box, code).stdout.strip()


def test_a_sandbox_outlives_a_reload_a_restart_a_crash_and_a_stop(host, runtime):
    configure(host, runtime, {"default": {}})
    assert "service: running" in host.run(*VMPOOL, *INSTALL).stderr
    verdict = host.run("systemd-analyze", "verify", *UNITS)
    assert verdict.stdout + verdict.stderr == ""
    box = host.vmpool("create")
    cell(host, box, "kept = 41")
    assert all("vmpool-sandboxes.service" in str(group) for group in host.machine_groups() or [""])
    configure(host, runtime, {"default": {}, "more": {"allow": ["a.test"]}})
    host.run("systemctl", "reload", "vmpool")
    assert host.vmpool("run", "--pool", "more", "-c", "6 * 7") == "42"
    waiting = (
        "import os\nopen('begun', 'x'); os.system('until [ -e go ]; do sleep 0.1; done'); kept += 1; kept"
    )
    with subprocess.Popen(host.command(VMPOOL[0], "-c", CELL, box, waiting), env=host.env, stdout=-1) as call:
        wait_until(lambda: host.vmpool("exec", box, "ls"))
        first = host.show("MainPID")
        host.run("systemctl", "restart", "vmpool")
        assert host.show("MainPID") not in (first, "0")
        host.run("systemctl", "kill", "--kill-whom=main", "--signal=KILL", "vmpool")
        host.vmpool("exec", box, "touch go")
        assert call.stdout.read() == b"42\n"
    assert host.show("NRestarts") == "1"
    host.vmpool("pause", box)
    assert cell(host, box, "kept") == "42"
    host.run("systemctl", "stop", "vmpool")
    wait_until(lambda: host.show("ActiveState", "vmpool-sandboxes") == "inactive")
    assert (host.machine_groups(), list(host.state.glob("machines/*"))) == ([], [])
    entries = map(json.loads, host.journal("--output=json", f"VMPOOL_SANDBOX={box}").splitlines())
    assert [(entry["VMPOOL_REASON"], entry["PRIORITY"]) for entry in entries] == [("daemon_stopped", "6")]
    assert "Traceback" not in host.journal()
    assert "systemctl start vmpool" in host.run(*VMPOOL, "run", "-c", "1", check=False).stderr
    host.run("systemctl", "start", "vmpool")
    assert cell(host, box, "kept") == "42"


@pytest.mark.gvisor
def test_an_install_pins_the_runtime_and_an_uninstall_leaves_only_the_state(host):
    host.path("/dev/kvm").unlink(missing_ok=True)
    host.vmpool(*INSTALL, "--accept-known-holes")
    text = host.path(CONFIG).read_text()
    assert '\nruntime = "gvisor"' in text
    assert host.run("stat", "--format=%G %a", "/run/vmpool/vmpool.sock").stdout == "vmpool 660\n"
    assert host.show("UnitFileState") == "enabled"
    box = host.vmpool("create")
    host.vmpool(*INSTALL)
    host.path(CONFIG).write_text(text.replace("#max_ready", "max_redy"))
    assert host.run("systemctl", "reload", "vmpool", check=False).returncode
    assert "max_redy is not a known key" in host.journal("--priority=err")
    assert cell(host, box, "kept = 6 * 7; kept") == "42"
    host.path(CONFIG).write_text(text)
    host.vmpool("service", "uninstall")
    assert not any(host.path(file).exists() for file in (*UNITS, "/etc/vmpool", "/run/vmpool"))
    assert host.run("getent", "group", "vmpool", check=False).returncode
    assert not any(host.path("/etc/systemd/system").glob("*/vmpool*"))
    assert (host.machine_groups(), (host.state / "state.db").exists()) == ([], True)
    host.vmpool(*INSTALL, "--accept-known-holes")
    assert cell(host, box, "kept") == "42"


@pytest.mark.gvisor
def test_the_watchdog_replaces_a_hung_daemon_and_a_failing_start_loses_no_sandbox(host, runtime):
    configure(host, runtime, {"default": {}})
    (drop_ins := host.path(f"{UNITS[0]}.d")).mkdir()
    (drop_ins / "test.conf").write_text(f"[Service]\nWatchdogSec={3 * SCALE}\nRestartSec=0.1\n")
    host.vmpool(*INSTALL)
    box = host.vmpool("create")
    cell(host, box, f"kept = 42; import time; time.sleep({4 * SCALE})")
    assert host.show("NRestarts") == "0"
    host.run("kill", "-STOP", host.show("MainPID"))
    wait_until(lambda: host.show("NRestarts") == "1")
    assert cell(host, box, "kept") == "42"
    host.path("/dev/kvm").unlink(missing_ok=True)
    configure(host, runtime, {"default": {"runtime": "firecracker"}})
    assert host.run("systemctl", "restart", "vmpool", check=False).returncode
    wait_until(lambda: host.journal().count("The pool asks for Firecracker") > 1)
    configure(host, runtime, {"default": {}})
    assert cell(host, box, "kept") == "42"
    host.run("systemctl", "kill", "--kill-whom=main", "--signal=KILL", "vmpool")
    host.run("systemctl", "stop", "vmpool")
    wait_until(lambda: not host.machine_groups())


@pytest.mark.gvisor
def test_the_units_restrictions_let_a_tenant_build_and_mount(host, runtime, add_small_template):
    add_small_template(host.state)
    configure(host, runtime, {"default": {"template": "small"}})
    host.vmpool(*INSTALL)
    script = (
        "import vmpool; client = vmpool.Client(); client.create_volume('units', '/run/units');"
        "client.build_template('task', 'FROM template://small\\nRUN echo built >/task');"
        "box = client.create(template='task', volumes={'/data': 'units'});"
        "print(box.run_command('cat /task; ls /data/basic.*').stdout, end='')"
    )
    assert host.run(sys.executable, "-c", script).stdout == "built\n/data/basic.target\n"
