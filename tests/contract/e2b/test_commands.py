"""Commands and terminals, through E2B's SDK."""

import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    RateLimitException,
    TimeoutException,
)

from tests.support.daemon import wait_until
from tests.support.e2b import Awaited, Following
from vmpool.deadlines import SCALE

pytestmark = pytest.mark.slow


def test_a_command_has_its_user_directory_variables_and_status(box):
    done = box.commands.run(
        'echo $(id -un) $PWD $HOME "$A"; echo é >&2', user="root", cwd="/tmp", envs={"A": "'\n"}
    )
    assert (done.stdout, done.stderr, done.exit_code) == ("root /tmp /root '\n\n", "é\n", 0)
    assert box.commands.run("cat; mkdir d; echo $A.").stdout == ".\n"
    assert box.commands.run("pwd", cwd="d").stdout == "/home/user/d\n"
    with pytest.raises(CommandExitException) as failed:
        box.commands.run("echo partial; exit 7")
    assert (failed.value.exit_code, failed.value.stdout, failed.value.error) == (
        7,
        "partial\n",
        "exit status 7",
    )
    with pytest.raises(InvalidArgumentException, match="missing"):
        box.commands.run("true", cwd="missing")
    with pytest.raises(AuthenticationException, match="no user 'nobody-here'"):
        box.commands.run("true", user="nobody-here")


def test_large_output_arrives_whole_with_its_characters(box):
    pieces = []
    done = box.commands.run("python -c \"print('€' * 3_000_000)\"", on_stdout=pieces.append)
    assert done.stdout == "".join(pieces) == "€" * 3_000_000 + "\n"
    assert len(pieces) > 1


@pytest.mark.lab
def test_a_background_command_streams_takes_input_and_can_be_found_again(box):
    script = "echo ready; while read line; do echo got $line; done; echo end"
    first = Following(
        box, "commands.run", script, background=True, stdin=True, envs={"A": "b"}, cwd="/tmp", timeout=0
    )
    wait_until(lambda: first.has("ready\n"))
    pid = first.handle.pid
    (listed,) = box.commands.list()
    assert (listed.pid, listed.cmd, listed.args) == (pid, "/bin/bash", ["-l", "-c", script])
    assert (listed.envs, listed.cwd) == ({"A": "b"}, "/tmp")
    box.commands.send_stdin(pid, "one\n")
    wait_until(lambda: first.has("got one\n"))
    first.handle.disconnect()
    second = box.commands.connect(pid, timeout=0)
    box.commands.send_stdin(pid, "two\n")
    box.commands.close_stdin(pid)
    assert second.wait().stdout == "got two\nend\n"
    for call in (lambda: box.commands.connect(pid), lambda: box.commands.send_stdin(pid, "x")):
        with pytest.raises(NotFoundException):
            call()


@pytest.mark.current_sdk
def test_input_can_be_streamed_and_another_shell_chosen(box):
    counter = box.commands.run("wc -c", background=True, stdin=True, shell=["sh", "-c"])
    blocks = [b"x" * 100_000] * 20
    if isinstance(box, Awaited):
        feeder = box.commands.stream_input(counter.pid)
        for block in blocks:
            feeder.send(block)
        feeder.close()
    else:
        box.commands.stream_input(counter.pid, blocks)
    counter.close_stdin()
    assert counter.wait().stdout == "2000000\n"
    with pytest.raises(InvalidArgumentException, match="Cannot run no-shell"):
        box.commands.run("true", shell=["no-shell"])


def test_a_command_ends_when_it_is_killed_or_out_of_time(box):
    sleeper = box.commands.run("sleep 1000", background=True)
    assert box.commands.kill(sleeper.pid)
    with pytest.raises(CommandExitException) as killed:
        sleeper.wait()
    assert (killed.value.exit_code, killed.value.error) == (-1, "signal: killed")
    assert not box.commands.kill(sleeper.pid)
    assert not box.commands.kill(1)
    with pytest.raises(TimeoutException):
        box.commands.run("sleep 1000", timeout=SCALE)
    wait_until(lambda: box.commands.list() == [])
    assert box.commands.run("pgrep -c sleep || true").stdout == "0\n"


def test_a_command_that_is_killed_while_it_forks_leaves_nothing_behind(box):
    forker = box.commands.run(
        "for n in 1 2 3 4 5 6 7 8; do sleep 1000 & done; while :; do sleep 0.02 & sleep 0.001; done",
        background=True,
    )
    assert box.commands.kill(forker.pid)
    with pytest.raises(CommandExitException) as killed:
        forker.wait()
    assert killed.value.error == "signal: killed"
    wait_until(lambda: box.commands.run("pgrep -c sleep || true").stdout == "0\n")


def test_streams_leave_room_for_the_call_that_ends_one(box):
    sleeper = box.commands.run("sleep 1000", background=True, timeout=0)
    followers = [box.commands.connect(sleeper.pid, timeout=0) for _ in range(55)]
    with pytest.raises(RateLimitException, match="limit of 56 streams"):
        box.commands.connect(sleeper.pid)
    assert sleeper.kill()
    for handle in (sleeper, *followers):
        with pytest.raises(CommandExitException):
            handle.wait()


def test_a_terminal_is_typed_at_resized_reconnected_to_and_killed(box):
    first = Following(box, "pty.create", PtySize(rows=24, cols=80), envs={"A": "b"}, timeout=0)
    pid = first.handle.pid
    box.pty.send_stdin(pid, b"echo size=$(tput cols)x$(tput lines) $A $TERM\n")
    wait_until(lambda: first.has("size=80x24 b xterm-256color"))
    first.handle.disconnect()
    second = Following(box, "pty.connect", pid, timeout=0)
    box.pty.resize(pid, PtySize(rows=40, cols=120))
    box.pty.send_stdin(pid, b"echo size=$(tput cols)x$(tput lines)\n")
    wait_until(lambda: second.has("size=120x40"))
    assert box.pty.kill(pid)
    wait_until(lambda: box.commands.list() == [])
    assert not box.pty.kill(pid)


def test_git_works(box):
    box.git.init("repository")
    box.files.write("repository/a", "text")
    box.git.add("repository")
    box.git.commit("repository", "First", author_name="Test", author_email="test@example.com")
    assert box.git.status("repository").is_clean


def test_a_command_that_succeeds_keeps_its_notes(box):
    done = box.commands.run("sleep 600 & echo started")
    assert (done.stdout, done.stderr.startswith("[vmpool] What background work prints")) == (
        "started\n",
        True,
    )
