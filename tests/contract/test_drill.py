"""The drill, on a host that is a network namespace of the test's own."""

import json
from contextlib import closing

import pytest

from tests.support.namespaces import Namespace

pytestmark = pytest.mark.slow

SMALL = {"disk_mib": 32, "max_processes": 16}


def drill(make_daemon, pool, *options, **sections):
    with closing(Namespace()) as host:
        host.ip("link add own type veth peer name end", "address add 10.99.0.1/24 dev own", "link set own up")
        daemon = make_daemon({"default": SMALL | pool}, host, **sections)
        with host.entered():
            done = daemon.cli("drill", *options)
    assert list(daemon.home.glob("drill-*")) == []
    return done


@pytest.mark.lab
def test_every_wall_holds_and_the_attempts_are_noticed(make_daemon):
    done = drill(make_daemon, {"allow": ["*"], "sudo": True}, "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    walls = {wall["wall"]: wall for wall in json.loads(done.stdout)["walls"]}
    assert (len(walls), {wall["breach"] for wall in walls.values()}) == (20, {""})
    assert "denied-destination" in walls["The host's listeners"]["detected"]
    noticed = walls["Credentials, mount and ptrace in the guest"]["detected"]
    assert noticed == ["credentials", "privileged-calls", "sensitive-paths"]


def test_a_policy_that_opens_the_host_fails_the_drill(make_daemon):
    done = drill(make_daemon, {"allow": ["127.0.0.1", "10.99.0.1"]})
    missing = [line for line in done.stdout.splitlines() if "MISSING" in line]
    assert (done.returncode, len(missing)) == (1, 2), done.stdout + done.stderr
    assert "reached 10.99.0.1:" in missing[0] and "reached 127.0.0.1:" in missing[0]
    assert "A second sandbox" in missing[1]


def test_the_monitors_walls_fail_where_nothing_is_recorded(make_daemon):
    done = drill(make_daemon, {}, monitor={"enabled": False})
    missing = [line for line in done.stdout.splitlines() if "MISSING" in line]
    assert (done.returncode, len(missing)) == (1, 7), done.stdout + done.stderr
    assert all("The monitor, against" in line for line in missing)
