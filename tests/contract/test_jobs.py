"""Background commands and cells, and terminals."""

import signal

import pytest

from tests.support.daemon import wait_until
from tests.support.guest import running, value_of
from vmpool import BadRequest
from vmpool.deadlines import SCALE


def read_until(job, wanted):
    wait_until(lambda: wanted in job.read().stdout)


def test_a_job_is_listed_fed_read_from_an_offset_and_waited_for(client, box):
    job = box.start('while read -r line; do echo "got $line"; done; exit 4', stdin=True)
    job.write("één\n")
    first = job.read(wait_s=20 * SCALE)
    assert (first.stdout, first.running, first.exit_code) == ("got één\n", True, None)
    (found,) = client.get(box.id).jobs()
    assert (found.id, found.pid, found.running) == (job.id, job.pid, True)
    assert found.wait(0.05).running
    found.write("two\n", close=True)
    rest = job.wait(offset=first.offset)
    assert (rest.stdout, rest.running, rest.exit_code) == ("got two\n", False, 4)
    assert job.read().stdout == "got één\ngot two\n"
    with pytest.raises(BadRequest, match="has ended"):
        job.write("late")


def test_a_job_takes_signals_and_a_stop_ends_its_whole_tree(box):
    polite = box.start("trap 'echo bye; exit 5' TERM; echo ready; while :; do sleep 0.05; done")
    read_until(polite, "ready")
    polite.signal(signal.SIGTERM)
    assert (polite.wait().stdout, polite.wait().exit_code) == ("ready\nbye\n", 5)
    for script in ("trap '' TERM INT; (setsid sleep 600 &); sleep 600", "sleep 600 & sleep 600 &"):
        job = box.start(script)
        wait_until(lambda: running(box, "sleep") == 2)
        job.stop()
        assert not job.wait().running
        wait_until(lambda: not running(box, "sleep"))
    assert box.start("sleep 600", timeout_s=0.2).wait().timed_out


def test_a_job_that_nobody_reads_never_blocks_and_says_what_was_lost(box):
    job = box.start("seq 1000000; touch finished")
    wait_until(lambda: not box.jobs()[0].running)
    output = job.read()
    assert output.truncated
    assert output.stdout.endswith("999999\n1000000\n")
    assert "bytes of older output are gone" in output.notes[0]


def test_a_cell_runs_in_the_background_and_can_be_stopped(box):
    job = box.start_code(
        "import os, time; print('begun')\n"
        "while not os.path.exists('go'): time.sleep(0.01)\ndisplay(1); x = 42; x"
    )
    read_until(job, "begun")
    blocked = box.run_code("1", timeout_s=0.1).error
    assert "an earlier cell is still running" in blocked.message
    box.write_file("go", "")
    done = job.wait()
    assert (done.value, done.displays, done.error) == ("42", [{"text/plain": "1"}], None)
    endless = box.start_code("print('begun')\nwhile True: pass")
    read_until(endless, "begun")
    endless.stop()
    assert endless.wait().error.kind == "cancelled"
    assert value_of(box, "x") == "42"


@pytest.mark.lab
def test_a_terminal_has_a_size_that_changes_and_takes_control_keys(box):
    shell = box.start("exec bash --norc -i", terminal=(100, 30))
    shell.write("stty size\n")
    read_until(shell, "30 100\r\n")
    shell.resize(50, 10)
    shell.write("stty size; sleep 600\n")
    read_until(shell, "10 50\r\n")
    wait_until(lambda: running(box, "sleep"))
    shell.write("\x03")
    wait_until(lambda: not running(box, "sleep"))
    shell.write("exit 6\n")
    assert shell.wait().exit_code == 6


def test_an_unread_result_outlasts_those_that_were_read_or_ended_earlier(box):
    long = box.start("read -r; exit 7", stdin=True)
    unread = box.start("exit 8")
    for _ in range(40):
        box.start("true").wait()
    long.write("\n")
    wait_until(lambda: not any(job.running for job in box.jobs()))
    assert (long.wait().exit_code, unread.wait().exit_code) == (7, 8)


@pytest.mark.slow
def test_a_wait_is_not_bound_by_the_longest_time_out(make_daemon):
    daemon = make_daemon(limits={"timeout_s": SCALE, "max_timeout_s": SCALE}).start()
    with daemon.client() as client, client.create() as box:
        assert box.start(f"sleep {2 * SCALE}; exit 3").wait().exit_code == 3


def test_a_resize_signals_the_job_and_its_children(box):
    loop = "trap 'stty size' WINCH; echo ready; while :; do sleep 0.05; done"
    for command in (loop, f'bash -c "{loop}"; true'):
        job = box.start(command, terminal=(80, 24))
        read_until(job, "ready")
        job.resize(120, 40)
        read_until(job, "40 120")
        job.stop()


def test_the_controlling_terminal_opens_wherever_the_runtime_has_one(box):
    done = box.start("echo hi >/dev/tty", terminal=(80, 24)).wait()
    is_older_gvisor = box.runtime == "gvisor" and not box.versions["gvisor"].startswith("release-")
    assert (done.stdout == "hi\r\n") == (not is_older_gvisor), done
