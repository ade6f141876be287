"""What the monitor notices, and what its rules do about it."""

import asyncio
import json
import os
import re
import signal
import threading
import time
from datetime import datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tests.support.daemon import settings_for, wait_until
from tests.support.guest import output_of, value_of
from tests.support.service import call, service_of
from vmpool import AtCapacity, SandboxGone
from vmpool.deadlines import SCALE
from vmpool.host import cgroups

pytestmark = pytest.mark.slow

CREDENTIALS = "/home/user/.aws/credentials"
READ = "import os; os.chdir('.aws'); open('../.aws/./credentials').read(); os.chdir('..')"
DIAL = """
import contextlib, urllib.request
with contextlib.suppress(OSError): urllib.request.urlopen("http://denied.test/")
"""


def planted(box):
    box.write_file(CREDENTIALS, "key")
    return box


def alert_on(daemon, box, rule):
    return wait_until(lambda: daemon.audit("alert", sandbox=box.id, rule=rule))[0]


def monitor_pid(daemon):
    with daemon.client() as client:
        return client.status()["monitor_pid"]


@pytest.mark.lab
def test_a_read_credential_and_a_denied_name_alert_within_a_second_on_the_right_sandbox(
    daemon, client, runtime
):
    with planted(client.create()) as box, planted(client.create()) as bystander:
        # What the dial needs is loaded first, so that the time is the alert's and not the guest's.
        value_of(
            box, "import contextlib, encodings.idna, urllib.request as r; r.install_opener(r.build_opener())"
        )
        value_of(bystander, "open('/etc/hostname').read()")
        # With no pool that allows anything, the gateway starts only when it is needed.
        bystander.url(8000)
        began = time.time()
        value_of(box, READ + DIAL)
        read, dialled = (alert_on(daemon, box, rule) for rule in ("credentials", "denied-destination"))
        for alert in (read, dialled):
            assert datetime.fromisoformat(alert["time"]).timestamp() - began < SCALE
        source = "sentry" if runtime == "gvisor" else "guest kernel"
        assert (read["subject"], read["source"], read["process"][:6]) == (CREDENTIALS, source, "python")
        assert (dialled["subject"].partition(":")[0], dialled["source"]) == ("denied.test", "gateway")
        value_of(box, "import ctypes; ctypes.CDLL(None).mount(b'a', b'/tmp', b'tmpfs', 0, None)")
        assert alert_on(daemon, box, "privileged-calls")["subject"] == "mount"
        output_of(box, "/usr/bin/env")
        wait_until(lambda: daemon.audit("program", sandbox=box.id, subject="/usr/bin/env"))
        (child,) = box.fork()
        for copy, path in ((child, "id_rsa"), (box, ".netrc")):
            output_of(copy, f"touch {path}")
            wait_until(lambda c=copy, p=path: daemon.audit("alert", sandbox=c.id, subject=f"/home/user/{p}"))
        child.kill()
        assert [len(daemon.audit("alert", sandbox=own.id)) for own in (child, bystander)] == [1, 0]


def test_a_sandbox_that_ends_with_its_deed_is_still_reported(daemon, client):
    client.run_code("open('/home/user/.pgpass', 'w')")
    wait_until(lambda: daemon.audit("alert", subject="/home/user/.pgpass"))


def test_a_scan_a_burst_and_a_sensitive_path_alert_and_a_missing_file_does_not(make_daemon):
    # How many forks fit into two seconds depends on the host's load. The windows have a unit test.
    daemon = make_daemon(rules={name: {"within_s": 600} for name in ("scan", "process-burst")}).start()
    with daemon.client() as client, client.create() as box:
        box.run_command("cat ~/.aws/credentials /etc/shadow")
        value_of(
            box, "import socket\nfor port in range(1, 40): socket.socket().connect_ex(('127.0.0.1', port))"
        )
        value_of(box, "import os\nfor _ in range(200): os.waitpid(os.fork() or os._exit(0), 0)")
        for rule in ("sensitive-paths", "scan", "process-burst"):
            alert_on(daemon, box, rule)
    assert not daemon.audit("alert", sandbox=box.id, rule="credentials")


def test_a_flood_is_limited_and_counted_and_hides_nothing_of_another(make_daemon):
    daemon = make_daemon(monitor={"max_events_per_s": 100}).start()
    with daemon.client() as client:
        noisy, quiet = client.create(), planted(client.create())
        noisy.start_code("import os\nwhile True: os.close(os.open('/etc/hostname', 0))")
        alert_on(daemon, noisy, "flood")
        began = time.time()
        value_of(quiet, READ)
        assert (
            datetime.fromisoformat(alert_on(daemon, quiet, "credentials")["time"]).timestamp() - began < SCALE
        )
        assert wait_until(lambda: daemon.audit("gap", sandbox=noisy.id), 60)[0]["lost"] > 0
        assert not daemon.audit("gap", sandbox=quiet.id)


def test_the_monitor_has_no_privilege_and_it_and_the_daemon_can_die_without_ending_the_watch(make_daemon):
    daemon = make_daemon().start()
    with daemon.client() as client:
        box, pid = planted(client.create()), monitor_pid(daemon)
        status = Path(f"/proc/{pid}/status").read_text()
        assert "Uid:\t1899999998" in status and "CapPrm:\t0000000000000000" in status
        os.kill(pid, signal.SIGSTOP)
        value_of(box, "open('/etc/hostname').read()")
        os.kill(pid, signal.SIGKILL)
        value_of(box, READ)
        alert_on(daemon, box, "credentials")
        assert [gap["why"] for gap in daemon.audit("gap", sandbox=box.id)] == ["the monitor stopped"]
        assert daemon.audit("monitor")[0]["down_s"] > 0
        daemon.crash()
        daemon.start()
        box.start("while :; do cat /etc/shadow; sleep 0.05; done")
        alert_on(daemon, box, "sensitive-paths")
        assert daemon.audit("gap", sandbox=box.id)[-1]["why"] == "no daemon was running"
        box.pause()
        output_of(box, "touch id_rsa")
        wait_until(lambda: daemon.audit("alert", sandbox=box.id, subject="/home/user/id_rsa"))


async def test_a_pool_can_refuse_work_while_it_is_unobserved(make_daemon):
    async with service_of(make_daemon({"default": {"require_monitor": True}, "lax": {}})) as service:
        strict, lax = [(await call(service, "create", pool=pool))["id"] for pool in ("default", "lax")]
        os.kill(service.monitor.process.pid, signal.SIGKILL)
        while service.monitor.is_up:
            await asyncio.sleep(0)
        for method, parameters in (("create", {}), ("run_code", {"sandbox": strict, "code": "1"})):
            with pytest.raises(AtCapacity, match="unobserved"):
                await call(service, method, **parameters)
        assert (await call(service, "run_code", sandbox=lax, code="1"))["value"] == "1"
        while not service.monitor.is_up:
            await asyncio.sleep(0.01)
        assert (await call(service, "run_code", sandbox=strict, code="1"))["value"] == "1"


def test_a_rule_can_send_a_webhook_kill_or_quarantine_and_the_caller_is_told_why(make_daemon, runtime):
    sent = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            sent.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(500 if len(sent) == 1 else 204)
            self.end_headers()

        def log_message(self, *_):
            pass

    daemon = make_daemon().start()
    with HTTPServer(("127.0.0.1", 0), Hook) as hook, daemon.client(daemon.token()) as client:
        threading.Thread(target=hook.serve_forever, args=(0.01,), daemon=True).start()
        rules = {
            "credentials": {"action": ["webhook", "kill"]},
            "no-tar": {"events": "exec", "match": "*/tar", "action": "quarantine"},
        }
        monitor = {"webhook_url": f"http://127.0.0.1:{hook.server_port}/?key=1"}
        box = planted(client.create(labels={"job": "1"}))
        assert daemon.reconfigure(settings_for(runtime, rules=rules, monitor=monitor)).returncode == 0
        with pytest.raises(
            SandboxGone, match=rf"broke the rule `credentials` \(open: {CREDENTIALS}\)"
        ) as gone:
            box.run_command(f"cat {CREDENTIALS}; sleep 600")
        assert gone.value.reason == "rule"
        wait_until(lambda: len(sent) == 2)
        hook.shutdown()
        assert (sent[1]["sandbox"], sent[1]["rule"], sent[1]["labels"]) == (
            box.id,
            "credentials",
            {"job": "1"},
        )
        with pytest.raises(SandboxGone, match="quarantined, because it broke the rule `no-tar`"):
            client.run_code("tar --version; sleep 600", "bash")
    assert "quarantined" in daemon.cli("ls").stdout


def test_what_a_template_has_not_been_seen_to_do_is_flagged_once_it_has_learned(make_daemon):
    daemon = make_daemon(monitor={"learn_sandboxes": 1}).start()

    def flagged(command):
        with daemon.client() as client, client.create() as box:
            output_of(box, f"{command}; cat /etc/shadow; :")
            alert_on(daemon, box, "sensitive-paths")
        # Its last alerts are written by the time that the daemon has stopped.
        daemon.stop()
        daemon.start()
        return [alert["subject"] for alert in daemon.audit("alert", sandbox=box.id, rule="unseen")]

    assert flagged("/usr/bin/id") == []
    assert flagged("/usr/bin/id; /usr/bin/uname") == flagged("/usr/bin/uname") == ["/usr/bin/uname"]
    assert "/usr/bin/id" in json.loads(daemon.cli("baseline", "python").stdout)["programs"]
    assert json.loads(daemon.cli("baseline", "python", "--relearn").stdout)["learning"]
    assert flagged("/usr/bin/uname") == []


@pytest.mark.parametrize(
    "blinding",
    ["ctypes.CDLL(None).prctl(15, b'caf\\xe9', 0, 0, 0)", "os.mkdir(b'caf\\xe9'); os.chdir(b'caf\\xe9')"],
)
def test_a_name_that_is_not_utf_8_hides_no_event_without_a_gap(daemon, box, runtime, blinding):
    value_of(
        planted(box), f"import ctypes, os; {blinding}; open({CREDENTIALS!r}); ctypes.CDLL(None).ptrace(0, 0)"
    )
    assert alert_on(daemon, box, "privileged-calls")["subject"] == "ptrace"
    if runtime == "gvisor":
        assert alert_on(daemon, box, "hidden")["subject"] == "open"
        assert wait_until(lambda: daemon.audit("gap", sandbox=box.id))[0]["lost"] >= 1
    else:
        assert alert_on(daemon, box, "credentials")


def test_ordinary_work_hides_nothing(daemon, client):
    with client.create() as box:
        value_of(box, "import numpy, subprocess; subprocess.run('ls / | cat; ./missing', shell=True)")
        output_of(box, "python3 -c 'import json'; sleep 2.5")
    wait_until(lambda: daemon.audit("end", sandbox=box.id))
    assert daemon.audit("gap", sandbox=box.id) == daemon.audit("alert", sandbox=box.id, rule="hidden") == []


def test_the_sidecars_have_cgroups_that_go_with_the_daemon(make_daemon):
    own = make_daemon({"default": {"allow": ["a.test"], "min_ready": 0, "max_ready": 0}}).start()
    groups = []
    for name, pid in (("gateway", own.gateway_pid()), ("monitor", monitor_pid(own))):
        file = Path(f"/proc/{pid}/cgroup")
        found = wait_until(lambda name=name, file=file: re.search(rf"vmpool_{name}-\w+", file.read_text()))
        groups.append(cgroups.Cgroup.named(found[0]).memory_limit_file)
        assert int(groups[-1].read_text()) < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    own.stop()
    assert not any(map(Path.exists, groups))
