"""Nodes that drain, restart and die, and a NATS server that goes away."""

import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support.cluster import create_on, nats_error, states
from tests.support.daemon import wait_until
from tests.support.guest import running, value_of
from tests.support.saved import furnish, has_its_state
from vmpool import HostError, NotAllowed, SandboxGone
from vmpool.deadlines import SCALE

pytestmark = pytest.mark.slow


@pytest.fixture
def cluster(make_cluster):
    made = make_cluster()
    for name in "abc":
        made.add(name).start()
    made.wait_until_whole()
    return made


@contextmanager
def under_load(nodes, token, kept=()):
    """Claims and calls go through each node all the while, and none may fail. Gives where claims went."""
    done, placed = threading.Event(), []

    def work(node):
        with node.remote(token) as client:
            while not done.is_set():
                with client.create() as box:
                    assert value_of(box, "6 * 7") == "42"
                assert client.run_code("6 * 7").value == "42"
                for sandbox_id in kept:
                    assert value_of(client.get(sandbox_id), "kept") == "42"
                placed.append(box.node)

    def see_more(count=4):
        before = len(placed)
        wait_until(lambda: len(placed) >= before + count or any(worker.done() for worker in workers), 60)
        return placed[before:]

    with ThreadPoolExecutor() as threads:
        workers = [threads.submit(work, node) for node in nodes]
        try:
            yield see_more
        finally:
            done.set()
            for worker in workers:
                worker.result()


def with_state(node, token):
    with node.client(token) as client:
        value_of(box := client.get(create_on(node, token)), "kept = 42")
    return box.id


def test_a_node_is_drained_and_stopped_with_no_failed_claim(cluster):
    a, b, c = cluster.nodes
    token = a.token()
    with under_load([b, c], token) as see_more:
        with under_load([a], token) as see_more_through_a:
            see_more_through_a(1)
            assert a.cli("drain").returncode == 0
            see_more_through_a(1)
            assert "a" not in see_more_through_a(3)
            assert states(b)["a"] == "draining"
        a.stop()
        a.process = None
        assert "a" not in see_more()[2:]
    assert states(b) == {"b": "serving", "c": "serving"}


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "cut off"])
def test_a_dead_nodes_sandboxes_are_reported_lost_within_ten_seconds_and_the_rest_go_on(cluster, how):
    a, b, c = cluster.nodes
    token = a.token("--allow-list")
    doomed, spared = with_state(a, token), with_state(c, token)
    with b.remote(token) as client, ThreadPoolExecutor() as threads:
        box = client.get(doomed)
        call = threads.submit(box.run_command, "sleep 999")
        wait_until(lambda: running(box, "sleep"))
        a.process.send_signal(how)
        began = time.monotonic()
        try:
            assert value_of(client.get(spared), "kept") == "42"
            assert call.exception().reason == "node_lost"
            with pytest.raises(SandboxGone, match="its node, a, does not answer"):
                box.run_code("kept")
            wait_until(lambda: states(c)["a"] == "lost")
            assert time.monotonic() - began < 10 * SCALE
            assert [found.id for found in client.list()] == [spared]
            assert "The node a is lost" in b.cli("ls").stderr
            with under_load([b, c], token, [spared]) as see_more:
                assert "a" not in see_more()
        finally:
            a.process.send_signal(signal.SIGCONT)
        if how == signal.SIGKILL:
            a.crash()
            a.start()
        cluster.wait_until_whole()
        assert value_of(box, "kept") == "42"
    wait_until(lambda: [record["outcome"] for record in b.audit("node", name="a")] == ["lost", "back"])


def test_a_call_through_another_node_is_picked_up_when_its_sandboxs_node_restarts(make_cluster):
    cluster = make_cluster()
    a, b = cluster.add("a").start(), cluster.add("b").start()
    heard = []
    with b.client() as client, ThreadPoolExecutor() as threads:
        box = client.get(create_on(a))
        script = "echo once >>runs; echo first; until [ -e go ]; do sleep 0.1; done; cat runs"
        call = threads.submit(box.run_command, script, on_output=lambda _, text: heard.append(text))
        wait_until(lambda: heard)
        a.leave()
        assert states(b)["a"] == "restarting"
        a.start()
        box.write_file("go", "")
        assert (call.result().exit_code, "".join(heard)) == (0, "first\nonce\n")


def test_every_node_serves_while_nats_is_away_and_rejoins_even_if_nats_lost_everything(small_cluster):
    a, b = (cluster := small_cluster).nodes
    c = cluster.add("c").start()
    cluster.wait_until_whole()
    token, doomed = a.token(), a.cli("token", "create", "doomed").stdout.strip()
    kept = [with_state(node, token) for node in (a, b)]
    with a.client() as client:
        client.get(kept[0]).snapshot("before")

    def knows(node, shown):
        try:
            node.remote(shown).close()
        except NotAllowed:
            return False
        return True

    with under_load([a, b], token, kept) as see_more:
        see_more()
        cluster.nats.stop()
        wait_until(lambda: all(map(nats_error, cluster.nodes)))
        see_more()
        assert "NATS IS AWAY" in a.cli("status").stdout
        cluster.nats.start()
        cluster.wait_until_whole()
        see_more()
        cluster.nats.stop()
        wait_until(lambda: all(map(nats_error, cluster.nodes)))
        newer, revoking = b.token(), b.cli("token", "revoke", "doomed")
        assert (revoking.returncode, "until they hear" in revoking.stderr) == (1, True)
        assert [knows(node, shown) for node in (a, b) for shown in (newer, doomed)] == [
            False,
            True,
            True,
            False,
        ]
        with a.client() as client, pytest.raises(HostError, match="only while NATS answers"):
            client.remove_snapshot(f"{client.get(kept[0]).tenant}/before")
        see_more()
    c.leave()
    with c.start().remote(token) as client:
        assert value_of(client.get(kept[0]), "kept") == "42"
    with under_load([a, b], token, kept) as see_more:
        cluster.nats.forget_all()
        cluster.nats.start()
        cluster.wait_until_whole()
        see_more()
    late = cluster.add("late").start()
    for node in cluster.nodes:
        wait_until(
            lambda n=node: [knows(n, shown) for shown in (token, newer, doomed)] == [True, True, False]
        )
    with late.client() as client:
        wait_until(lambda: [found.name for found in client.list_snapshots()] == ["before"])
    assert not any(node.audit("node", outcome="lost") for node in cluster.nodes)


def test_a_nats_that_hangs_delays_no_claim_and_loses_no_node(make_cluster):
    cluster = make_cluster()
    a, b = cluster.add("a").start(), cluster.add("b").start()
    kept = with_state(a, token := a.token())
    cluster.nats.process.send_signal(signal.SIGSTOP)
    with under_load([b], token, [kept]) as see_more:
        wait_until(lambda: nats_error(a) and nats_error(b))
        see_more()
        cluster.nats.process.send_signal(signal.SIGCONT)
        cluster.wait_until_whole()
    assert not (a.audit("node") or b.audit("node"))


def test_a_node_with_another_secret_or_a_copied_state_is_refused(make_cluster, tmp_path):
    cluster = make_cluster()
    a = cluster.add("a").start()
    (tmp_path / "wrong").write_text("x" * 32)
    (tmp_path / "short").write_text("x" * 31)
    for file, words in (
        ("wrong", "has another secret"),
        ("short", "fewer than 32"),
        ("none", "No such file"),
    ):
        refused = cluster.add("stranger", cluster={"secret_file": str(tmp_path / file)}).cli("serve")
        assert (refused.returncode, words in refused.stderr) == (1, True), refused.stderr
    copy = cluster.add("copy")
    for file in a.home.glob("state.db*"):
        shutil.copy(file, copy.home)
    assert "The node a at 127.0.0.1" in copy.cli("serve").stderr
    assert states(a) == {"a": "serving"}


def test_work_outlasts_idling_and_its_nodes_stop_through_another_node(make_cluster):
    cluster = make_cluster()
    a, b = (cluster.add(name).start() for name in "ab")
    cluster.wait_until_whole()
    token = a.token()
    with b.remote(token) as client:
        box = client.get(create_on(a, token, idle_timeout_s=3 * SCALE))
        furnish(box)
        wait_until(lambda: client.get(box.id).paused)
        assert has_its_state(box)
        a.stop(pause=True)
        a.start()
        cluster.wait_until_whole()
        assert has_its_state(box)
