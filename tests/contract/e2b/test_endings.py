"""What E2B's SDK raises when a sandbox or the daemon goes away under a call."""

import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import AuthenticationException, TimeoutException

from tests.support.daemon import free_port, wait_until
from tests.support.e2b import IS_OLD, Following
from vmpool.deadlines import SCALE

pytestmark = pytest.mark.slow

WAIT = "open('began', 'w'); print('began', flush=True); import time; time.sleep(1000)"


def failures_of_calls_under(notebook, mishap):
    """A command's and a cell's, which would else run for minutes."""
    command = notebook.commands.run("sleep 1000", background=True, timeout=0)
    printed = []
    with ThreadPoolExecutor() as threads:
        cell = threads.submit(notebook.run_code, WAIT, timeout=0, on_stdout=printed.append)
        calls = [threads.submit(command.wait), cell]
        # Until the cell's answer has begun, a failure is still a status, and no dropped stream.
        wait_until(lambda: printed)
        mishap()
        began = time.monotonic()
        errors = [call.exception() for call in calls]
    assert time.monotonic() - began < 10 * SCALE
    return errors


@pytest.mark.parametrize("how", ["killed on request", "time-out of 1 s"])
def test_a_sandbox_that_is_killed_or_expires_ends_its_calls(notebook, how):
    mishap = notebook.kill if "killed" in how else lambda: notebook.set_timeout(1)
    command, cell = failures_of_calls_under(notebook, mishap)
    assert all(isinstance(error, TimeoutException) for error in (command, cell)), (command, cell)
    assert type(command).__name__ == ("TimeoutException" if IS_OLD else "SandboxNotRunningException")
    assert "sandbox was killed or reached its end of life" in str(command)
    assert "sandbox was killed" in str(cell)
    for call in (notebook.run_code, notebook.commands.run, notebook.files.read, notebook.files.list):
        with pytest.raises(TimeoutException, match=how):
            call("true")


@pytest.mark.parametrize("how", ["crash", "leave"])
def test_a_dropped_stream_raises_and_its_work_is_there_after_the_restart(
    make_daemon, point_at, interpreters, how
):
    own = make_daemon(server={"listen": f"127.0.0.1:{free_port()}"}).start()
    point_at(own, own.token())
    notebook = interpreters.create(timeout=900)
    end = notebook.get_info().end_at
    echo = notebook.commands.run("cat", background=True, stdin=True, timeout=0)
    command, cell = failures_of_calls_under(notebook, getattr(own, how))
    assert type(command).__name__ in (
        ("TimeoutException", "ConnectError") if IS_OLD else ("SandboxUnreachableException",)
    ), command
    # For a sandbox that may still run, the interpreter's SDK passes its HTTP library's error on.
    assert isinstance(cell, httpx.TransportError), cell
    own.start()
    assert notebook.get_info().end_at == end
    again = Following(notebook, "commands.connect", echo.pid)
    notebook.commands.send_stdin(echo.pid, "still here")
    wait_until(lambda: again.has("still here"))


def test_revoking_the_api_key_ends_the_streams_and_tokens_that_it_led_to(daemon, interpreters):
    token = daemon.cli("token", "create", "brief", "--tenant", "e2b").stdout.strip()
    notebook = interpreters.create(api_key=token.replace("vmp_", "e2b_"))
    command, cell = failures_of_calls_under(notebook, lambda: daemon.cli("token", "revoke", "brief"))
    assert isinstance(command, AuthenticationException), command
    assert isinstance(cell, httpx.TransportError), cell
    with pytest.raises(AuthenticationException, match="revoked"):
        notebook.files.read("began")
    assert interpreters.connect(notebook.sandbox_id).files.read("began") == ""
