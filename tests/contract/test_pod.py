"""The daemon in a container that has only what the Kubernetes manifests grant."""

import re
from contextlib import closing

import pytest

from tests.support.cluster import Nats
from tests.support.daemon import wait_until
from tests.support.guest import value_of
from tests.support.images import layer
from tests.support.namespaces import Namespace
from tests.support.pod import MEMORY_MIB, Pod
from vmpool import BadRequest, HostError, SandboxGone
from vmpool.audit import reading
from vmpool.deadlines import SCALE

pytestmark = [pytest.mark.slow, pytest.mark.kubernetes]

SYS_ADMIN = 1 << 21
DIAL = "import urllib.request; urllib.request.urlopen('http://denied.test/')"


@pytest.fixture
def pod(runtime, add_small_template, tmp_path):
    with closing(Namespace()) as namespace:
        made = Pod(tmp_path / "pod", runtime, namespace)
        add_small_template(made.directory / "state")
        with namespace.entered():
            nats = Nats(tmp_path, port=4222).start()
        try:
            yield made.start()
        finally:
            if made.process and made.process.poll() is None:
                made.signal("KILL")
            nats.stop()
    assert "Traceback" not in made.log(), made.log()


def test_the_grants_are_enough_and_a_pod_drains_before_it_ends(pod):
    def rules_broken():
        return {record.get("rule") for record in reading.latest(pod.directory / "state/audit")}

    with pod.client() as client:
        state = client.status()
        assert (state["cluster"]["node"], state["cluster"]["nats_error"]) == ("node-1", None)
        assert 0 < state["host"]["budget_mib"] < MEMORY_MIB
        assert pod.passes("readinessProbe")
        box = client.create()
        value_of(box, "kept = 42")
        wait_until(lambda: client.status()["pools"]["default"]["settled"])
        assert pod.holders_of(SYS_ADMIN) == ["tini", "vmpool"]
        (child,) = box.fork()
        child.pause()
        assert value_of(child, "kept") == "42"
        child.kill()
        value_of(box, "open('id_rsa', 'w')")
        assert box.run_code(DIAL).error
        wait_until(lambda: {"credentials", "denied-destination"} <= rules_broken())
        with pod.execute(*pod.container["lifecycle"]["preStop"]["exec"]["command"]) as hook:
            wait_until(lambda: not pod.passes("readinessProbe"))
            assert (pod.passes("livenessProbe"), value_of(box, "kept"), hook.poll()) == (True, "42", None)
            box.kill()
            assert hook.wait(60 * SCALE) == 0
    assert pod.signal("TERM") == 0


def test_what_outlasts_the_drain_is_paused_for_the_next_pod_and_a_killed_container_starts_again(pod):
    with pod.client() as client:
        value_of(box := client.create(), "kept = 42")
    *shell, script = pod.container["lifecycle"]["preStop"]["exec"]["command"]
    with pod.execute(*shell, script.replace("sleep 5", ":").replace("--timeout 240", "--timeout 0")):
        assert pod.process.wait(120 * SCALE) == 0
    with pod.start().client() as client:
        assert value_of(client.get(box.id), "kept") == "42"
    pod.signal("KILL")
    with pod.start().client() as client:
        with pytest.raises(SandboxGone):
            client.get(box.id)
        assert client.run_code("6 * 7").value == "42"
    assert pod.signal("TERM") == 0


@pytest.mark.gvisor
def test_a_build_names_the_capabilities_that_it_needs_and_works_with_them(pod, tmp_path):
    archive = layer(tmp_path / "archive", {"file": b"data"})
    with pod.client() as client, pytest.raises(HostError, match="grant the daemon") as refusal:
        client.create_volume("prices", archive)
    pod.container["securityContext"]["capabilities"]["add"] += re.findall("[A-Z_]{5,}", str(refusal.value))
    assert pod.signal("TERM") == 0
    with pod.start().client() as client:
        client.create_volume("prices", archive)
        client.build_template("task", "FROM template://small\nCOPY --chown=5:5 file /", archive)
        box = client.create(template="task", volumes={"/data": "prices"})
        assert box.run_command("stat -c %u /file; cat /data/file").stdout == "5\ndata"
        # It fails only at the gateway, which the confined pull has reached.
        with pytest.raises(BadRequest, match="network policy stopped denied"):
            client.build_template("pulled", "FROM denied.test/app")
        box.kill()
    assert pod.signal("TERM") == 0
