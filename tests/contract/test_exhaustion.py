"""Running out of something hurts only the code that did it, and the result names the limit."""

import asyncio
import errno

import pytest

from tests.support.daemon import DISK_MIB, MAX_PROCESSES, MEMORY_MIB, wait_until
from tests.support.guest import error_of, output_of, running, value_of
from vmpool import AsyncClient, AtCapacity, BadRequest, FileError
from vmpool.deadlines import SCALE

EAT = 'held = []\nwhile True: held.append(b"m" * 20_000_000)'


@pytest.mark.lab
def test_using_up_memory_costs_only_the_interpreter(client, box):
    with client.create() as neighbour:
        neighbour.run_code("kept = 1")
        server = box.start("sleep 600")
        error = error_of(box, EAT)
        assert (error.kind, error.state_lost) == ("out_of_memory", True)
        assert f"out of memory (its limit is {MEMORY_MIB} MiB)" in error.message
        assert output_of(box, "echo alive") == "alive\n"
        assert value_of(box, "6 * 7") == "42"
        assert server.read().running
        assert value_of(neighbour, "kept") == "1"


@pytest.mark.slow
def test_other_ways_to_use_up_memory_are_named_too(box):
    box.run_code("kept = 1")
    done = box.run_command("tail /dev/zero")
    assert (done.out_of_memory, done.timed_out) == (True, False)
    assert f"{MEMORY_MIB} MiB" in done.notes[0]
    child = box.run_code("!tail /dev/zero")
    assert "A process that the cell started was killed" in child.notes[0]
    assert value_of(box, "kept") == "1"
    assert error_of(box, "b'm' * (1 << 46)").kind == "out_of_memory"
    assert error_of(box, f"b'm' * ({8 * MEMORY_MIB} << 20)").kind == "out_of_memory"
    eat = "const held = []; while (true) held.push(Buffer.alloc(2e7, 1))"
    assert error_of(box, eat, "javascript").kind == "out_of_memory"
    assert not box.run_command("exit 137").out_of_memory


@pytest.mark.lab
@pytest.mark.slow
def test_using_up_processes_names_the_limit_and_leaves_room_to_clean_up(box):
    cell = box.run_code(
        "import subprocess\nchildren = []\nwhile True: children.append(subprocess.Popen(['sleep', '600']))"
    )
    assert cell.error.name == "BlockingIOError"
    assert f"limit of {MAX_PROCESSES} processes" in cell.notes[0]
    assert MAX_PROCESSES // 2 < running(box, "sleep") <= MAX_PROCESSES
    output_of(box, "pkill sleep")
    assert value_of(box, "[child.wait() for child in children][0]") == "-15"


@pytest.mark.slow
def test_a_fork_bomb_ends_with_its_time_out(box):
    assert box.run_command("bomb() { bomb | bomb & }; bomb; while :; do :; done", timeout_s=SCALE).timed_out
    wait_until(lambda: running(box, "bash") <= 1)
    cell = box.run_code(
        "import threading, time\nwhile True: threading.Thread(target=time.sleep, args=[600]).start()"
    )
    assert f"limit of {MAX_PROCESSES} processes" in cell.notes[0]
    assert output_of(box, "echo alive") == "alive\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "directory", [pytest.param("/home/user", marks=pytest.mark.lab), "/tmp", "/var/tmp", "/dev/shm"]
)
def test_filling_any_writable_place_names_the_limit_and_spares_the_rest(box, directory):
    box.run_code("kept = 1")
    box.write_file(f"{directory}/old", "old")
    done = box.run_command(f"head -c {4 * DISK_MIB}M /dev/zero >{directory}/big")
    assert (done.exit_code, done.out_of_memory) == (1, False)
    assert f"disk holds {DISK_MIB} MiB" in done.notes[0]
    with pytest.raises(FileError, match=f"{DISK_MIB} MiB") as refused:
        box.write_file(f"{directory}/old", bytes(8 << 20))
    assert refused.value.errno == errno.ENOSPC
    assert box.read_file(f"{directory}/old") == b"old"
    assert not [entry for entry in box.list_files(directory) if "vmpool" in entry.name]
    assert value_of(box, "kept") == "1"
    box.remove(f"{directory}/big")
    box.write_file(f"{directory}/new", bytes(8 << 20))


def test_the_user_can_write_nowhere_else_that_no_limit_counts(box):
    mounts = output_of(
        box,
        r"for m in $(cut -d' ' -f2 /proc/mounts); do "
        r"[ -d $m ] && touch $m/probe 2>/dev/null && echo $m; done; true",
    )
    assert mounts.split() == ["/dev/shm"]


def test_input_past_a_limit_is_refused_by_name_and_runs_nothing(box):
    for named, call in [
        ("8 MiB", lambda: box.run_code("#" * (9 << 20))),
        ("32 MiB", lambda: box.run_command("cat", stdin=bytes(33 << 20))),
        ("32 MiB", lambda: box.run_command("cat", stdin=bytes(64 << 20))),
        ("100 KiB", lambda: box.run_command("true", env={"BIG": "x" * 200_000})),
        ("max_timeout_s", lambda: box.run_code("1", timeout_s=1e6)),
        ("max_output_bytes", lambda: box.run_code("1", max_output_bytes=1 << 40)),
        ("timeout_s", lambda: box.run_code("1", timeout_s=-1)),
        ("timeout_s", lambda: box.run_code("1", timeout_s=float("nan"))),
        ("language", lambda: box.run_code("1", "cobol")),
        ("NUL", lambda: box.run_command("echo \0")),
        ("env", lambda: box.run_command("true", env={"A=B": "c"})),
        ("env", lambda: box.run_command("true", env={"A": 1})),
        ("code", lambda: box.run_code("'\udcff'")),
        ("path", lambda: box.read_file("x" * 5000)),
    ]:
        with pytest.raises(BadRequest, match=named):
            call()
    assert value_of(box, "6 * 7") == "42"


async def test_calls_at_once_are_limited_for_each_sandbox(daemon):
    async with AsyncClient(daemon.url) as client, await client.create() as box:
        job = await box.start("sleep 600")
        waits = [asyncio.create_task(job.wait()) for _ in range(65)]
        (refused,), waiting = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        assert isinstance(refused.exception(), AtCapacity)
        assert "64 calls at once" in str(refused.exception())
        for wait in waiting:
            wait.cancel()


def assert_nothing_is_left_of_a_bomb(box):
    assert (box.read_file("kept"), value_of(box, "6 * 7")) == (b"mine", "42")
    wait_until(lambda: running(box, "python3") == 1)
    assert int(output_of(box, "ps -C python3 | wc -l")) < 16


@pytest.mark.slow
def test_a_fork_bomb_ends_its_cell_and_not_its_sandbox(make_daemon):
    daemon = make_daemon({"default": {"max_processes": 256, "min_ready": 0, "max_ready": 0}}).start()
    with daemon.client() as client, client.create() as box:
        box.write_file("kept", "mine")
        for bomb in (
            "while True: os.fork()",
            "while True:\n  try: os.fork()\n  except OSError: pass",
            "while True:\n  try: os.fork()\n  except BaseException: pass",
            "import pandas\nwhile True:\n  try: os.fork()\n  except OSError: pass",
        ):
            error = box.run_code(f"import os\n{bomb}", timeout_s=6 * SCALE).error
            assert error.kind in ("timeout", "out_of_memory") or error.name == "BlockingIOError"
            assert_nothing_is_left_of_a_bomb(box)


@pytest.mark.slow
def test_an_interrupt_reaches_code_that_is_waiting_to_fork(box):
    nested = """
import os, signal, time
for _ in range(14):
    if not os.fork():
        time.sleep(600)
if not (child := os.fork()):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        os.fork()
    except KeyboardInterrupt:
        os._exit(7)
    os._exit(0)
os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
"""
    assert value_of(box, nested) == "7"


@pytest.mark.lab
def test_a_cell_that_is_refused_a_fork_leaves_no_bomb_behind(box):
    box.write_file("kept", "mine")
    few = "import os, resource\nresource.setrlimit(resource.RLIMIT_NPROC, (8, 8))\nfirst = os.getpid()\n"
    bomb = "while True:\n  try: os.fork()\n  except OSError:\n    if os.getpid() == first: raise"
    assert error_of(box, few + bomb).name == "BlockingIOError"
    assert_nothing_is_left_of_a_bomb(box)


@pytest.mark.slow
def test_a_very_deep_tree_is_removed(box):
    code = "import os\nfor _ in range(2500): os.mkdir('deep'); os.chdir('deep'); os.symlink('/', 'link')"
    assert box.run_code(f"{code}\nos.chdir('/home/user')").error is None
    box.remove("deep", recursive=True)
    assert box.run_command("test -e deep").exit_code == 1
