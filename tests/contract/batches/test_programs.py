"""A program runs as a script does, and gets a verdict of its own whatever it does."""

import pytest

from tests.support.batches import in_turn, printed, program
from tests.support.daemon import MEMORY_MIB, wait_until
from vmpool import BadRequest, Program
from vmpool.deadlines import SCALE

pytestmark = pytest.mark.slow
both = pytest.mark.parametrize("isolation", ["sandbox", pytest.param("process", marks=pytest.mark.lab)])

A_SCRIPT = """
    import atexit, os, sys, threading, time
    atexit.register(print, "at exit")
    print(__name__, sys.argv, os.path.basename(__file__), sys.path[0] == os.getcwd())
    print(open("data/cases.json").read(), input(), open("/dev/stdin").readable(), os.environ["WORD"])
    open("/dev/stderr", "w").write("語")
    threading.Thread(target=lambda: (time.sleep(0.1), print("thread"))).start()
    sys.exit(3)
"""


@both
def test_a_program_is_a_script_with_files_input_variables_and_a_status(client, isolation):
    given = {"files": {"data/cases.json": b"[]"}, "stdin": "three\n", "env": {"WORD": "é"}}
    script, raises, bash = in_turn(
        client,
        program(A_SCRIPT, **given),
        "def f():\n    1 / 0\nf()",
        program(
            "read -r line; echo $0 $line $WORD $(<data/cases.json); kill -TERM $$", language="sh", **given
        ),
        isolation=isolation,
    )
    assert script.stdout == "__main__ ['main.py'] main.py True\n[] three True é\nthread\nat exit\n"
    assert (script.exit_code, script.stderr, script.failure, script.timed_out) == (3, "語", None, False)
    assert script.usage.wall_s >= 0.1 and 2 < script.usage.peak_memory_mib < 100
    assert raises.exit_code == 1 and raises.stderr.count("File") == 2 and "    1 / 0\n" in raises.stderr
    assert (bash.stdout, bash.exit_code) == ("main.sh three é []\n", 143)


def test_a_forked_program_behaves_as_one_that_python_started(client):
    programs = [
        "from sys import *; print([(s.encoding, s.errors, s.name, s.mode) for s in (stdin, stdout, stderr)])",
        "print(sorted(globals()), __spec__, __doc__)",
        "def f(x: int): pass\nprint(f.__annotations__)",
        "def (",
        "raise SystemExit('why')",
        "raise KeyboardInterrupt",
        "import ctypes; ctypes.string_at(0)",
        "out = open(1, 'w'); out.write('never flushed')",
        "import builtins; builtins.out = open(1, 'wb'); out.write(b'held by another module')",
        "import gc; out = open(1, 'w'); out.write('frozen'); gc.freeze()",
        "import sys; sys.stdout.reconfigure(write_through=False); print('pending'); sys.exit = print",
        "class Last:\n    def __del__(self): print('finalized')\nlast = Last()",
        "def f():\n    try: yield\n    finally: print('closed')\nnext(suspended := f())",
        "import ctypes; ctypes.CDLL(None).printf(b'from C')",
        "import multiprocessing as m\ndef f(x): return x * x\nwith m.Pool(2) as p: print(p.map(f, [2, 3]))",
        "\ufeffimport os\r\nprint(os.listdir('/proc/self/fd')[:5], 'é')\r\n",
        program("import random; print(random.mine)", files={"random.py": "mine = 1"}),
        program("print(hash('a'))", env={"PYTHONHASHSEED": "1"}),
        program(
            "import sys; print(len(sys.stdin.read()), len(open('f').read()))",
            stdin="a\r\n" * 10**6,
            files={"f": bytes(20 << 20)},
        ),
        program("console.log(require('fs').readFileSync(0, 'utf8'))", language="js", stdin="hello"),
    ]
    started, forked = (
        [
            (done.exit_code, done.stdout, done.stderr.splitlines()[-1:])
            for done in client.run_batch(programs, isolation=how)
        ]
        for how in ("sandbox", "process")
    )
    assert forked == started
    assert [status for status, _, _ in forked] == [0, 0, 0, 1, 1, 130, 139] + [0] * 13


def test_forked_programs_draw_different_numbers(client):
    assert len(set(printed(in_turn(client, *["import random; print(random.random())"] * 3)))) == 3


@both
def test_a_program_that_hangs_floods_or_eats_memory_gets_its_verdict_and_the_next_gets_its_own(
    client, isolation
):
    deaf = (
        "import signal, time\nsignal.signal(signal.SIGTERM, signal.SIG_IGN)\nprint('began')\ntime.sleep(1e6)"
    )
    hangs, floods, small, large, fine = in_turn(
        client,
        program(deaf, timeout_s=1.5 * SCALE),
        program("while True: print('x' * 999)", timeout_s=1.5 * SCALE),
        program("data = b'x' * (80 << 20)", memory_mib=50),
        "data = []\nwhile True: data.append(b'x' * (8 << 20))",
        program("print(len(b'x' * (20 << 20)))", memory_mib=50),
        isolation=isolation,
        max_output_bytes=1000,
    )
    assert (hangs.timed_out, hangs.exit_code, hangs.stdout) == (True, 137, "began\n")
    assert hangs.usage.wall_s >= 1.5 * SCALE
    assert floods.timed_out and floods.truncated and len(floods.stdout) < 1100
    for done in (small, large):
        assert (done.out_of_memory, done.exit_code, done.timed_out, done.failure) == (True, 137, False, None)
    assert "50 MiB" in small.notes[-1]
    assert printed([fine]) == [str(20 << 20)] and not fine.out_of_memory


def test_a_fork_bomb_never_passes_and_harms_no_other_program(client):
    bomb = program(
        "import os\nwhile True:\n    try: os.fork()\n    except OSError: pass", timeout_s=2 * SCALE
    )
    before, bombed, after = in_turn(client, "print(1)", bomb, "print(2)")
    assert printed([before, after]) == ["1", "2"]
    assert bombed.timed_out or bombed.out_of_memory or bombed.failure.reason == "crashed"


def test_a_bad_program_is_named_and_the_rest_run(client):
    bad = {
        "not int": 7,
        "language": Program("1", language="cobol"),
        "within the program's directory": Program("1", files={"a/../../b": ""}),
        "/etc/x must be a path within": Program("1", files={"/etc/x": ""}),
        "name of the program itself": Program("1", files={"./main.py": ""}),
        "map paths": Program("1", files=["a"]),
        "Cannot write the program's file 'a/b'": Program("1", files={"a": "", "a/b": ""}),
        "timeout_s": Program("1", timeout_s=0),
        f"at most the pool's {MEMORY_MIB}": Program("1", memory_mib=MEMORY_MIB + 1),
        "larger than the limit": Program("#" * (9 << 20)),
        "limit of 32 MiB": Program("1", stdin=bytes(17 << 20), files={"f": bytes(16 << 20)}),
    }
    *refused, last = in_turn(client, *bad.values(), "import os; print(os.listdir())")
    for words, done in zip(bad, refused, strict=True):
        assert isinstance(done.failure, BadRequest) and words in str(done.failure) and done.exit_code is None
    assert printed([last]) == ["['main.py']"]


@both
def test_leaving_a_batch_stops_its_programs_and_ends_its_sandboxes(daemon, isolation):
    labels = {"left": isolation}
    with daemon.client() as client:
        programs = [program("print(1)"), program("import time; time.sleep(1e6)", timeout_s=3000)]
        for _ in client.run_batch(programs, isolation=isolation, concurrency=2, labels=labels):
            wait_until(lambda: client.list(labels=labels))
            break
        wait_until(lambda: not client.list(labels=labels))
