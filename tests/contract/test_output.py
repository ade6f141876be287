"""Output arrives whole, in its own stream and its own call."""

import re

import pytest

from tests.support.daemon import wait_until
from tests.support.guest import output_of, value_of
from vmpool.deadlines import SCALE


def cut_bytes(text):
    return int(re.search(r"\n\[\.\.\. (\d+) bytes cut \.\.\.\]\n", text)[1])


@pytest.mark.lab
def test_a_character_split_between_chunks_survives(box):
    code, whole = 'print("x" + "語" * 50_000)', "x" + "語" * 50_000 + "\n"
    pieces = []
    assert box.run_code(code).stdout == whole
    assert box.run_code(code, on_output=lambda _, text: pieces.append(text)).stdout == whole
    assert "".join(pieces) == whole
    for limit in (1000, 1001, 1002, 1003):
        cut = box.run_code(code, max_output_bytes=limit)
        assert cut.truncated
        assert "\ufffd" not in cut.stdout
    pieces.clear()
    slow = r"printf '\350\252'; sleep 0.3; printf '\236'"
    assert output_of(box, slow, on_output=lambda _, text: pieces.append(text)) == "語"
    assert pieces == ["語"]


def test_bytes_that_are_not_text_are_replaced_visibly(box):
    assert output_of(box, r"printf 'ok\377\376\000end'") == "ok\ufffd\ufffd\0end"
    assert output_of(box, r"printf 'cut\350\252'") == "cut\ufffd"
    assert box.run_code("print('\\udcff')").stdout == "\\udcff\n"
    assert output_of(box, "echo next") == "next\n"


@pytest.mark.slow
def test_a_flood_keeps_its_ends_and_its_value_in_flat_memory(make_daemon):
    daemon = make_daemon().start()
    lines = 2_000_000 if SCALE == 1 else 200_000
    total = sum(len(str(number)) + 92 for number in range(lines))
    with daemon.client() as client, client.create() as box:
        before = daemon.peak_memory_mib()
        cell = box.run_code(
            f'for i in range({lines}): print(i, "." * 90)\n"finished"',
            max_output_bytes=1 << 20,
        )
        assert (cell.value, cell.error, cell.truncated) == ("'finished'", None, True)
        assert cell.stdout.startswith("0 ...")
        assert cell.stdout.endswith(f"{lines - 1} {'.' * 90}\n")
        assert cut_bytes(cell.stdout) == total - (1 << 20)
        sizes = []
        box.run_command(
            f"yes | head -c {total}", max_output_bytes=1000, on_output=lambda _, text: sizes.append(len(text))
        )
        assert sum(sizes) == total
        assert daemon.peak_memory_mib() - before < 24


def test_cut_output_says_where_the_whole_is(box):
    done = box.run_command("seq 100000", max_output_bytes=100)
    path = re.search(r"All of stdout is in the sandbox's file (\S+)\.$", done.notes[0])[1]
    assert box.read_file(path).split() == [b"%d" % number for number in range(1, 100_001)]
    cell = box.run_code("'v' * 5000", max_output_bytes=100)
    assert cell.truncated
    assert cut_bytes(cell.value) == 5002 - 100


def test_a_million_characters_go_in_and_come_out_whole(box):
    text = ("aé語🙂 " * 200_000)[:1_000_000]
    cell = box.run_code(f"text = {text!r}\nprint(text, end='')\ntext")
    assert (cell.stdout, cell.value, cell.truncated) == (text, repr(text), False)
    assert output_of(box, "cat", stdin=text) == text
    assert output_of(box, f"printf %s '{text}'") == text


def test_lines_and_the_exit_code_are_kept_apart_from_framing(box):
    done = box.run_command(r"printf 'top\n\n\ntotal=4'; exit 3")
    assert (done.stdout, done.stderr, done.exit_code) == ("top\n\n\ntotal=4", "", 3)
    assert output_of(box, r"printf '\r\n\n \t\r'") == "\r\n\n \t\r"
    assert box.run_code("print('no end', end='')").stdout == "no end"


def test_each_stream_is_labelled_whole_and_in_order(box):
    loop = "for n in 1 2 3; do echo step$n; echo warn$n >&2; done"
    streamed = {"stdout": "", "stderr": ""}
    done = box.run_command(loop, on_output=lambda name, text: streamed.update({name: streamed[name] + text}))
    assert streamed == {"stdout": done.stdout, "stderr": done.stderr}
    assert (done.stdout, done.stderr) == ("step1\nstep2\nstep3\n", "warn1\nwarn2\nwarn3\n")
    assert output_of(box, f"{loop} 2>&1") == "step1\nwarn1\nstep2\nwarn2\nstep3\nwarn3\n"
    assert output_of(box, "echo by name >/dev/stdout") == "by name\n"


def test_all_that_a_cell_wrote_belongs_to_its_result(box):
    cell = box.run_code(
        "import ctypes, os, subprocess, sys, threading\n"
        "print('python')\n"
        "os.write(1, b'descriptor\\n')\n"
        "subprocess.run('echo child; echo complaint >&2', shell=True)\n"
        "thread = threading.Thread(target=print, args=['thread']); thread.start(); thread.join()\n"
        "sys.stdout.buffer.write(b'buffer\\n')\n"
        "ctypes.CDLL(None).printf(b'C library\\n');"
    )
    assert sorted(cell.stdout.splitlines()) == [
        "C library",
        "buffer",
        "child",
        "descriptor",
        "python",
        "thread",
    ]
    assert cell.stdout.startswith("python\ndescriptor\nchild\nthread\n")
    assert cell.stderr == "complaint\n"
    for _ in range(10):
        assert len(box.run_code("os.system('head -c 300000 /dev/zero');").stdout) == 300_000
        assert box.run_code("1").stdout == ""


def test_a_flood_of_lines_stays_in_order_with_what_follows_it(box):
    flood = "import multiprocessing, os, subprocess, sys, time\nfor n in range(9000): print(n)\n"
    lines = "".join(f"{number}\n" for number in range(9000))
    for after in [
        "print('last')",
        "os.system('echo last');",
        "subprocess.run(['echo', 'last']);",
        "child = multiprocessing.Process(target=print, args=['last']); child.start(); child.join()",
        "sys.stdout.flush(); os.write(1, b'last\\n');",
        "print('last', flush=True); os._exit(1)",
    ]:
        cell = box.run_code(flood + after)
        assert (cell.stdout, cell.stderr) == (f"{lines}last\n", ""), after
    wait = "print('last')\nwhile not os.path.exists('go'): time.sleep(0.01)"
    value_of(box, flood + wait, on_output=lambda _, text: "last" in text and box.write_file("go", ""))


def test_output_arrives_while_the_work_still_runs(box):
    wait = "import os, time; print('waiting')\nwhile not os.path.exists('go'): time.sleep(0.01)\n'done'"
    assert value_of(box, wait, on_output=lambda *_: box.write_file("go", "")) == "'done'"
    assert (
        output_of(
            box,
            "printf waiting; until [ -e on ]; do sleep 0.01; done",
            on_output=lambda *_: box.write_file("on", ""),
        )
        == "waiting"
    )


def test_a_background_child_neither_holds_the_call_nor_leaks_into_the_next(box):
    pid = output_of(box, '(while sleep 0.2; do echo tick; echo >>ticks; done) & echo "pid $!"').split()[1]
    assert output_of(box, "sleep 0.5; echo second") == "second\n"
    output_of(box, "(head -c 5000000 /dev/zero && touch written) &")
    wait_until(lambda: box.run_command("test -e written && test $(wc -l <ticks) -ge 4").exit_code == 0)
    output_of(box, f"kill -0 {pid}")


@pytest.mark.parametrize(
    "death", ["os._exit(1)", "import ctypes; ctypes.string_at(0)", "os.kill(os.getpid(), 9)"]
)
@pytest.mark.parametrize("lines", [0, 30_000])
@pytest.mark.slow
def test_all_that_a_cell_printed_before_it_crashed_arrives(box, death, lines):
    code = (
        f"import os, sys\nfor n in range({lines}): print(n)\nprint('half', end=''); sys.stderr.write('way')\n"
    )
    cell = box.run_code(code + death, max_output_bytes=1 << 20)
    assert cell.error.state_lost
    # Sending is done by a thread too, and a death in the middle of that is admitted.
    if not any("died while it was printing" in note for note in cell.notes):
        assert cell.stdout == "".join(f"{n}\n" for n in range(lines)) + "half"
        assert "way" in cell.stderr


def test_what_is_printed_between_calls_can_be_read(box):
    wait = "until [ -e go ]; do sleep 0.05; done"
    started = box.run_command(f"({wait}; echo late) &")
    value_of(box, f"import subprocess; child = subprocess.Popen('{wait}; echo later', shell=True)")
    box.write_file("go", "")
    wait_until(lambda: output_of(box, "cat /var/log/vmpool/*.later | sort") == "late\nlater\n")
    for result, printed in ((started, b"late\n"), (box.run_code("1"), b"later\n")):
        assert box.read_file(re.search(r"/\S+\.later", result.notes[0])[0]) == printed
    assert box.run_code("1").notes == box.run_command("true").notes == []
