"""The lives of sandboxes, through E2B's SDK."""

from datetime import UTC, datetime, timedelta

import pytest
from e2b import (
    AuthenticationException,
    SandboxException,
    SandboxNotFoundException,
    SandboxQuery,
    SandboxState,
    Template,
    TimeoutException,
    Volume,
)

from tests.support.daemon import wait_until
from vmpool.ids import without_secret

pytestmark = pytest.mark.slow


def seconds_left(box):
    return (box.get_info().end_at - datetime.now(UTC)).total_seconds()


def ids_in(pages):
    found = []
    while pages.has_next:
        found.append([getattr(item, "sandbox_id", None) or item.snapshot_id for item in pages.next_items()])
    return found


def test_a_sandbox_is_created_described_connected_to_and_killed(sandboxes, daemon):
    box = sandboxes.create(timeout=1000, metadata={"k y": "a&b/c"}, envs={"GREETING": "it's $HOME"})
    info = box.get_info()
    assert (info.template_id, info.metadata, info.state) == ("base", {"k y": "a&b/c"}, SandboxState.RUNNING)
    assert (info.cpu_count, round((info.end_at - info.started_at).total_seconds())) == (1, 1000)
    again = sandboxes.connect(box.sandbox_id)
    said = again.commands.run('echo "$GREETING" $PWD $(id -un) $(sudo id -un)').stdout
    assert said == "it's $HOME /home/user user root\n"
    assert box.is_running()
    assert (box.kill(), again.kill(), box.is_running()) == (True, False, False)
    for call in (box.get_info, box.connect, box.pause, box.get_metrics, lambda: box.set_timeout(5)):
        with pytest.raises(SandboxNotFoundException):
            call()
    logged = without_secret(box.sandbox_id)
    (started,) = wait_until(lambda: daemon.audit("call", sandbox=logged, method="process.start"))
    assert (started["front"], started["tenant"], started["token"][:6]) == ("e2b", "e2b", "token-")


def test_the_time_out_moves_either_way_and_connecting_only_lengthens_it(box):
    box.set_timeout(5000)
    box.connect(timeout=100)
    assert 4900 < seconds_left(box) <= 5000
    box.set_timeout(200)
    assert 100 < seconds_left(box) <= 200
    box.connect(timeout=3000)
    assert 2900 < seconds_left(box) <= 3000
    box.set_timeout(86_400)
    assert 86_000 < seconds_left(box) < 86_400
    box.set_timeout(0)
    wait_until(lambda: not box.is_running())


def test_a_list_has_filters_and_pages(sandboxes):
    labels = {"k y": "a&b/c=%20"}
    first, second = (sandboxes.create(metadata=labels) for _ in range(2))
    third = sandboxes.create("code-interpreter-v1", metadata={"k y": "other"})
    one, two, three = (box.sandbox_id for box in (first, second, third))
    assert ids_in(sandboxes.list(limit=2)) == [[three, two], [one]]
    assert ids_in(sandboxes.list(SandboxQuery(metadata=labels), limit=1)) == [[two], [one]]
    first.pause()
    assert ids_in(sandboxes.list(SandboxQuery(state=[SandboxState.PAUSED]))) == [[one]]
    assert ids_in(sandboxes.list(SandboxQuery(labels, [SandboxState.RUNNING]))) == [[two]]
    pages = sandboxes.list(limit=1)
    pages.next_items()
    third.kill()
    assert ids_in(pages) == [[two], [one]]


@pytest.mark.current_sdk
def test_a_list_can_be_turned_round_and_cut_by_time_and_template(sandboxes):
    first, second = sandboxes.create(), sandboxes.create("code-interpreter-v1")
    assert ids_in(sandboxes.list(order="asc", limit=1)) == [[first.sandbox_id], [second.sandbox_id]]
    for query in (
        SandboxQuery(started_after=second.get_info().started_at),
        SandboxQuery(template="code-interpreter-v1"),
    ):
        assert ids_in(sandboxes.list(query)) == [[second.sandbox_id]]


@pytest.mark.lab
def test_a_paused_sandbox_stays_so_until_it_is_connected_to_and_then_has_its_memory(notebook):
    notebook.run_code("kept = 42")
    sleeper = notebook.commands.run("sleep 1000", background=True, timeout=0)
    assert (notebook.pause(), notebook.pause()) == (True, False)
    with pytest.raises(TimeoutException):
        sleeper.wait()
    for call in (lambda: notebook.run_code("1"), lambda: notebook.files.read("/etc/hostname")):
        with pytest.raises(TimeoutException, match="is paused"):
            call()
    assert (notebook.is_running(), notebook.get_info().state) == (False, SandboxState.PAUSED)
    assert notebook.get_metrics() == []
    notebook.connect(timeout=700)
    assert 600 < seconds_left(notebook) <= 700
    assert notebook.run_code("kept").text == "42"
    assert [process.pid for process in notebook.commands.list()] == [sleeper.pid]


def test_a_sandbox_can_pause_at_its_time_out_and_wake_at_its_next_call(sandboxes):
    box = sandboxes.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    box.files.write("kept", "yes")
    box.set_timeout(0)
    wait_until(lambda: box.get_info().state == SandboxState.PAUSED)
    assert box.get_info().lifecycle["on_timeout"] == "pause"
    assert box.files.read("kept") == "yes"
    assert seconds_left(box) > 200


def test_a_snapshot_is_a_template_that_outlives_its_sandbox(sandboxes, box):
    box.files.write("kept", "yes")
    unnamed, named = box.create_snapshot(), box.create_snapshot("mine")
    assert ids_in(box.list_snapshots(limit=1)) == [["mine"], [unnamed.snapshot_id]]
    for taken in ("mine", "base"):
        with pytest.raises(SandboxException, match="Choose another"):
            box.create_snapshot(taken)
    box.kill()
    copy = sandboxes.create(named.snapshot_id)
    assert (copy.commands.run("cat kept; sudo true").stdout, copy.get_info().template_id) == ("yes", "mine")
    assert ids_in(copy.list_snapshots()) == [[]]
    assert [Template.exists(name) for name in ("mine", "base", "other")] == [True, True, False]
    assert [sandboxes.delete_snapshot("mine") for _ in range(2)] == [True, False]
    with pytest.raises(SandboxException, match=r"no template `mine`.*\[e2b.templates\]"):
        sandboxes.create("mine")


def test_forks_have_the_memory_and_tokens_of_their_own(notebook):
    notebook.run_code("seen = [1]")
    first, second = notebook.fork(count=2, timeout=800)
    first.run_code("seen.append(2)")
    assert [box.run_code("seen").text for box in (notebook, first, second)] == ["[1]", "[1, 2]", "[1]"]
    assert len({box.traffic_access_token for box in (notebook, first, second)}) == 3
    assert 700 < seconds_left(second) <= 800


@pytest.mark.lab
def test_metrics_show_what_the_sandbox_uses(box):
    box.commands.run("head -c 30M /dev/urandom >large")
    box.commands.run(
        "python -c \"held = b'm' * (60 << 20); open('busy', 'w')\nwhile 1: pass\"", background=True
    )
    wait_until(lambda: box.files.exists("busy"))
    (sample,) = box.get_metrics()
    assert 60 << 20 < sample.mem_used < sample.mem_total
    assert 30 << 20 <= sample.disk_used < sample.disk_total
    wait_until(lambda: 0 < box.get_metrics()[-1].cpu_used_pct <= 100)
    assert box.get_metrics(start=sample.timestamp, end=sample.timestamp) == [sample]
    assert box.get_metrics(end=sample.timestamp - timedelta(hours=1)) == []


@pytest.mark.current_sdk
def test_a_repeated_create_gives_the_same_sandbox(sandboxes):
    first, repeat, other = (sandboxes.create(idempotency_key=key) for key in ("one", "one", "two"))
    assert first.sandbox_id == repeat.sandbox_id != other.sandbox_id
    assert repeat.commands.run("echo ok").stdout == "ok\n"


def test_a_token_works_under_either_prefix_and_no_other_does(sandboxes, api_key):
    assert sandboxes.create(api_key=api_key.replace("vmp_", "e2b_")).kill()
    with pytest.raises(AuthenticationException, match="unknown or revoked"):
        sandboxes.create(api_key="e2b_" + "0" * 48)


def test_what_vmpool_lacks_is_refused_with_its_own_way(sandboxes, box):
    rules = {"rules": {"example.com": [{"transform": {"headers": {"a": "b"}}}]}}
    for call, way in (
        (lambda: Template.build(Template().from_base_image(), "mine:v1"), "a name of its own"),
        (lambda: Volume.create("shared"), "`create_volume`"),
        (lambda: sandboxes.create(volume_mounts={"/mnt": "shared"}), "volumes of vmpool's own client"),
        (lambda: sandboxes.create("base", mcp={"fetch": {}}), "own /mcp"),
        (lambda: sandboxes.create(network=rules), "`secrets`"),
        (
            lambda: sandboxes.create(network={"allow_out": ["example.com"], "deny_out": ["0.0.0.0/0"]}),
            "The pool",
        ),
        (lambda: sandboxes.create(timeout=100_000), r"limits\.max_lifetime_s"),
        (lambda: box.pause(keep_memory=False), "always saves the memory"),
    ):
        with pytest.raises(Exception, match=way) as refused:
            call()
        assert type(refused.value).__module__.startswith("e2b")
    assert ids_in(sandboxes.list()) == [[box.sandbox_id]]
