"""Sandboxes and their calls outlive the daemon, and nothing runs twice."""

import asyncio
import io
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.daemon import wait_until
from tests.support.guest import output_of, running, value_of
from tests.support.mcp import ask, over_stdio
from vmpool import AsyncClient, CallLost, DaemonUnavailable, SandboxGone
from vmpool.deadlines import SCALE
from vmpool.rpc import wire

pytestmark = pytest.mark.slow

ON_DEMAND = {"default": {"min_ready": 0, "max_ready": 0}}
WAIT_FOR_GO = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.02)\n"


@pytest.fixture
def own(make_daemon):
    return make_daemon(ON_DEMAND).start()


@pytest.mark.parametrize("ending", [pytest.param("crash", marks=pytest.mark.lab), "leave"])
def test_running_calls_are_picked_up_and_run_once(own, ending):
    def restart():
        getattr(own, ending)()
        own.start()

    with own.client() as client, ThreadPoolExecutor() as threads:
        box, heard = client.create(max_lifetime_s=3000), []
        listed = own.cli("ls", "--json").stdout
        box.run_code("runs = 0")
        output_of(box, "sleep 9999 &")
        code = f"runs += 1; print('before', flush=True)\n{WAIT_FOR_GO}print('after'); runs"
        cell = threads.submit(box.run_code, code, on_output=lambda _, text: heard.append(text))
        script = "echo once >>log; until [ -e go ]; do sleep 0.02; done; cat log -"
        command = threads.submit(box.run_command, script, stdin="input")
        job = threads.submit(box.start("echo a; until [ -e go ]; do sleep 0.02; done; echo b").wait)
        wait_until(lambda: heard and "log" in output_of(box, "ls"))
        for _ in range(2 if SCALE == 1 else 1):
            restart()
        box.write_file("go", "")
        assert (cell.result().value, cell.result().stdout) == ("1", "before\nafter\n")
        assert "".join(heard) == "before\nafter\n"
        assert (command.result().stdout, job.result().stdout) == ("once\ninput", "a\nb\n")
        assert running(box, "sleep") == 1
        assert own.cli("ls", "--json").stdout == listed


@pytest.mark.parametrize("ending", ["crash", "leave"])
async def test_a_call_in_a_fresh_sandbox_is_picked_up_and_its_sandbox_then_ends(own, ending):
    async with AsyncClient(own.url) as client:
        begun = asyncio.Event()
        code = f"print('begun', flush=True)\n{WAIT_FOR_GO}6 * 7"
        call = asyncio.create_task(client.run_code(code, on_output=lambda *_: begun.set()))
        await begun.wait()
        getattr(own, ending)()
        own.start()
        (box,) = await client.list()
        await box.write_file("go", "")
        assert ((await call).value, (await call).stdout) == ("42", "begun\n")
        assert await client.list() == []


async def test_callers_who_wait_for_a_clone_or_come_during_a_restart_are_served(own):
    async with AsyncClient(own.url) as client:
        calls = [asyncio.create_task(client.run_code(f"{number} + 1")) for number in range(8)]
        while not (await client.status())["pools"]["default"]["waiting"]:
            await asyncio.sleep(0.001)
        await asyncio.to_thread(own.leave)
        calls.append(asyncio.create_task(client.run_code("8 + 1")))
        await asyncio.to_thread(own.start)
        assert [cell.value for cell in await asyncio.gather(*calls)] == [str(n) for n in range(1, 10)]


class Interrupting(io.BytesIO):
    """Restarts the daemon once, when a transfer is well under way."""

    def __init__(self, daemon, content=b""):
        super().__init__(content)
        self.daemon = daemon

    def _interrupt(self):
        if self.daemon and self.tell() > 9 << 20:
            daemon, self.daemon = self.daemon, None
            daemon.leave()
            daemon.start()

    def read(self, size):
        self._interrupt()
        return super().read(size)

    def write(self, data):
        self._interrupt()
        return super().write(data)


def test_transfers_and_long_streams_go_on_where_they_broke_off(own):
    content = os.urandom(24 << 20)
    with own.client() as client:
        box = client.create()
        box.write_file("large", upload := Interrupting(own, content))
        box.download("large", download := Interrupting(own))
        assert (upload.daemon, download.daemon, download.getvalue() == content) == (None, None, True)
        heard = Interrupting(own)
        done = box.run_command("seq 3000000", on_output=lambda _, text: heard.write(text.encode()))
        assert heard.getvalue() == "".join(f"{number}\n" for number in range(1, 3_000_001)).encode()
        assert (done.exit_code, done.truncated, heard.daemon) == (0, True, None)
        assert "The daemon restarted" in done.notes[-1]


def test_an_upload_that_cannot_start_over_says_so_and_leaves_the_old_file(own):
    class Pipe(Interrupting):
        def seek(self, *_):
            raise OSError

    with own.client() as client:
        box = client.create()
        box.write_file("large", "old")
        with pytest.raises(CallLost, match="may have run"):
            box.write_file("large", Pipe(own, bytes(24 << 20)))
        assert box.read_file("large") == b"old"


def send(daemon, method, name, sent_ago_s=None, /, **parameters):
    with socket.socket(socket.AF_UNIX) as stream:
        stream.connect(str(daemon.socket))
        about = {"call": name * 16, "sent_ago_s": sent_ago_s}
        stream.sendall(wire.frame([wire.VERSION, method, parameters, None, False, about]))
        buffer, message = bytearray(), [wire.ALIVE]
        while message == [wire.ALIVE]:
            while not wire.has_frame(buffer):
                buffer += stream.recv(1 << 16)
            message = wire.take_message(buffer)
    return message[1]


def test_a_repeat_never_runs_what_may_have_run_and_runs_what_never_arrived(daemon, client, box):
    add = {"sandbox": box.id, "code": "runs += 1"}
    box.run_code("runs = 0")
    assert send(daemon, "run_code", "a", **add)["error"] is None
    assert send(daemon, "run_code", "a", 0.1, **add)[0] == "CallLost"
    # From further back than the sandbox can remember.
    assert send(daemon, "run_code", "b", 1e9, **add)[0] == "CallLost"
    assert send(daemon, "run_code", "c", 0.1, code="1")[0] == "CallLost"
    assert value_of(box, "runs") == "1"
    assert send(daemon, "run_code", "d", 0.1, **add)["error"] is None
    assert value_of(box, "runs") == "2"
    for method, parameters in (
        ("create", {}),
        ("fork", {"sandbox": box.id, "count": 2}),
        ("snapshot", {"sandbox": box.id, "name": "repeated"}),
    ):
        name = f"{len(method):x}"
        first, repeat = (send(daemon, method, name, ago, **parameters) for ago in (None, 0.1))
        assert first == repeat
    found = client.list()
    assert len(found) == 4
    assert send(daemon, "snapshot.remove", "e", 0.1, name="repeated")[0] == "CallLost"
    assert send(daemon, "status", "../")[0] == "BadRequest"
    client.remove_snapshot("repeated")
    for made in found:
        made.kill()


def test_a_daemon_that_does_not_return_is_given_up_on_and_a_stopped_one_at_once(own):
    with own.client(reconnect_s=0.2) as client:
        box = client.create()
        with pytest.raises(CallLost, match="may have run"):
            box.run_code(f"print(flush=True)\n{WAIT_FOR_GO}kept = 42", on_output=lambda *_: own.crash())
        with pytest.raises(DaemonUnavailable, match="No daemon answers") as refused:
            box.run_code("kept = 0")
        assert not isinstance(refused.value, CallLost)
        own.start()
        box.write_file("go", "")
        assert value_of(box, "kept") == "42"
    with own.client(reconnect_s=1e6) as client:
        own.stop()
        with pytest.raises(DaemonUnavailable):
            client.status()


def test_deadlines_and_the_reasons_for_ends_outlive_the_daemon(own):
    with own.client() as client:
        killed, stopped, idle = client.create(), client.create(), client.create(idle_timeout_s=2 * SCALE)
        expiring = client.create(max_lifetime_s=SCALE)
        killed.kill()
        own.crash()
        time.sleep(SCALE)
        own.start()
        # The new daemon cannot know that the idle one was never used.
        wait_until(lambda: sorted(box.paused for box in client.list()) == [False, True])
        own.stop()
        own.start()
        killed.kill()
        assert [box.id for box in client.list()] == [idle.id]
        for box, reason in (
            (killed, "killed"),
            (expiring, "lifetime"),
            (stopped, "daemon_stopped"),
        ):
            with pytest.raises(SandboxGone) as gone:
                box.run_code("1")
            assert gone.value.reason == reason


async def test_a_stdio_client_keeps_its_own_sandbox_and_it_still_ends_when_the_client_leaves(make_daemon):
    own = make_daemon(ON_DEMAND, limits={"idle_timeout_s": 2 * SCALE}).start()
    async with over_stdio(own) as mcp:
        await ask(mcp, "run_code", code="kept = 42")
        own.leave()
        own.start()
        await asyncio.sleep(3 * SCALE)
        assert await ask(mcp, "run_code", code="kept") == ["42"]
        with own.client() as client:
            (box,) = client.list()
            box.extend(600)
    with own.client() as client:
        wait_until(lambda: not client.list())
