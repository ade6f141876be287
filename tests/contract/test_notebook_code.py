"""Python as models write it: for a notebook, or as a script."""

import pytest

from tests.support.daemon import wait_until
from tests.support.guest import error_of, output_of, value_of


@pytest.mark.parametrize(
    "harm",
    [
        "import os; os.close(1)",
        "import os; os.closerange(0, 3); log = open('log', 'w')",
        "import os; os.dup2(os.open(os.devnull, os.O_WRONLY), 1); 1 / 0",
        "with open(2, 'w') as file: pass",
        "import io, sys; sys.stdout = sys.stderr = io.StringIO(); 1 / 0",
        "import sys; sys.stdout.detach()",
        "import os; os.set_blocking(1, False)",
    ],
)
def test_every_cell_starts_with_working_standard_streams(box, harm):
    box.run_code(f"kept = 42\n{harm}")
    cell = box.run_code(
        "import os, sys; print('ok' * 2**20, sys.stdin.read()); os.system('echo child >&2'); kept"
    )
    assert (cell.stdout == "ok" * 2**20 + " \n", cell.stderr, cell.value) == (True, "child\n", "42")


@pytest.mark.parametrize(
    "start", ["threading.Thread(target=harm).start()", "signal.signal(signal.SIGUSR1, harm)"]
)
def test_streams_that_are_closed_between_cells_work_in_the_next(box, start):
    harm = "def harm(*_): open('go').read(); os.close(1); os.mkdir('done')"
    cell = box.run_code(f"import os, signal, threading; os.mkfifo('go')\n{harm}\n{start}\nos.getpid()")
    wake = f"kill -USR1 {cell.value};" if "signal" in start else ""
    assert box.run_command(f"{wake} echo >go; until [ -d done ]; do sleep 0.05; done").exit_code == 0
    assert box.run_code("print('ok')").stdout == "ok\n"


def test_a_shell_that_redirects_its_streams_does_so_for_one_cell(box):
    for harm in ("exec >&-", "exec >/dev/null 2>&1"):
        box.run_code(f"kept=42; {harm}", "bash", context="shell")
        cell = box.run_code("echo $kept; echo err >&2", "bash", context="shell")
        assert (cell.stdout, cell.stderr) == ("42\n", "err\n")


@pytest.mark.parametrize(
    ("name", "handler"), [("ALRM", "give_up"), ("USR1", "give_up"), ("ALRM", "signal.SIG_DFL")]
)
def test_a_signal_between_cells_costs_no_variables(box, name, handler):
    pid = value_of(
        box,
        "import os, signal\nkept = 41\ndef give_up(*_): raise SystemExit('late')\n"
        f"signal.signal(signal.SIG{name}, {handler}); os.getpid()",
    )
    output_of(box, f"kill -{name} {pid}; sleep 0.3")
    cell = box.run_code("kept + 1")
    assert (cell.value, "SystemExit('late')" in cell.earlier_output) == ("42", handler == "give_up")
    assert error_of(box, f"signal.raise_signal(signal.SIG{name})").state_lost is False


def test_an_alarm_that_was_left_set_costs_no_variables(box):
    box.run_code("import signal\nkept = 1\nsignal.signal(signal.SIGALRM, lambda *_: 1 / 0); signal.alarm(1)")
    wait_until(lambda: "ZeroDivisionError" in box.run_command("cat /var/log/vmpool/*.later").stdout)
    assert value_of(box, "kept") == "1"


def test_what_is_printed_between_cells_comes_with_the_next_one(box):
    box.run_code(
        "import os, threading; os.mkfifo('go')\n"
        "threading.Thread(target=lambda: print(open('go').read())).start()"
    )
    output_of(box, "printf late >go; until grep -qs late /var/log/vmpool/*.later; do sleep 0.05; done")
    cell = box.run_code("print('now')")
    assert (cell.earlier_output.strip(), cell.stdout, box.run_code("1").earlier_output) == (
        "late",
        "now\n",
        "",
    )


def test_an_indented_cell_runs(box):
    assert value_of(box, "\n    x = 1\n    x + 1\n") == "2"
    assert value_of(box, "# why\n\tdef f():\n\t\treturn '''a\nb'''\n\n\t!true\n\tf()\n\t") == repr("a\nb")
    assert error_of(box, "x = 1\n    y = 2").name == "IndentationError"


@pytest.mark.slow
def test_magics_work_as_in_ipython(box):
    timed = box.run_code("%%time\ntotal = 45\ntotal + 1")
    assert ("Wall time" in timed.stdout, timed.value, value_of(box, "total")) == (True, "46", "45"), timed
    assert "per loop" in box.run_code("import math\n%timeit -n 2 -r 1 math.fsum(range(9))").stdout
    box.run_code("# the rates\n%%writefile tax.py\nRATE = 0.2\nprint('ran')")
    assert box.run_code("%run tax.py\nRATE").stdout == "ran\n"
    for question in ("len?", "?len"):
        answer = box.run_code(question).stdout
        assert ("Return the number of items" in answer, "\x1b" in answer) == (True, False)
    assert value_of(box, "get_ipython().run_line_magic('env', 'N=7'); import os; os.environ['N']") == "'7'"
    quiet = box.run_code("%%capture out\nprint('hidden')\n!echo too")
    assert (quiet.stdout, value_of(box, "out.stdout")) == ("", repr("hidden\ntoo\n"))
    assert value_of(box, "def f(n):\n    x = %time n + 1\n    return x\nf(1)") == "2"
    assert value_of(box, "names = !printf 'a\\nb'\nnames.s") == "'a b'"
    assert value_of(box, "%config Application.log_level = 30\nopen is __builtins__.open") == "True"
    for code in ("%%time\n1 / 0", "%%capture\n1 / 0"):
        error = error_of(box, code)
        assert (error.name, "IPython" in error.traceback, ".vmpool" in error.traceback) == (
            "ZeroDivisionError",
            False,
            False,
        )
    assert "`%nope` not found" in error_of(box, "import json\n%nope").message
    assert value_of(box, "json.__name__") == "'json'"
    assert value_of(box, "%reset -f\n'json' in dir(), __file__") == "(False, '/home/user/cell.py')"
    assert error_of(box, "exit(3)").exit_code == 3
    assert "3/3" in box.run_code("from tqdm.notebook import tqdm; sum(tqdm(range(3)))").stderr


def test_a_shell_line_takes_the_cells_expressions_and_leaves_the_shells(box):
    box.run_code("name, rate = 'ann', 0.256")
    line = "!echo {name.upper()} {rate:.1f} $name '$name' $$HOME ${USER} x{1,2} {{a}} | awk '{print}'"
    assert box.run_code(line).stdout == "ANN 0.3 ann $name /home/user user x1 x2 {a}\n"
    assert value_of(box, "import sys; 'IPython' in sys.modules") == "False"


@pytest.mark.slow
def test_ipythons_displays_give_a_display_each_or_nothing(box):
    def shown(code):
        cell = box.run_code(code)
        assert (cell.error, cell.stdout, cell.stderr, cell.value) == (None, "", "", None)
        return cell.displays

    assert shown("display('a', display_id=True).update('b')") == [
        {"text/plain": "'a'"},
        {"text/plain": "'b'"},
    ]
    assert shown("from IPython.display import *; display_html('<b>x</b>', raw=True)") == [
        {"text/html": "<b>x</b>"}
    ]
    assert shown("clear_output(); clear_output(wait=True)") == []
    assert shown("display_markdown(Markdown('# x'))")[0]["text/markdown"] == "# x"
    assert shown("class Own:\n    def _ipython_display_(self): display(1)\nOwn()") == [{"text/plain": "1"}]
    (figure,) = shown("import plotly.graph_objects as go; go.Figure(go.Bar(y=[2, 3])).show()")
    assert '"y":[2,3]' in figure["application/vnd.plotly.v1+json"]
    (picture,) = shown("import matplotlib.pyplot as plt; plt.plot([1]); display(plt.gcf())")
    assert picture["image/png"].startswith(b"\x89PNG")


def test_a_cell_has_a_file_in_the_working_directory(box):
    assert value_of(box, "import os; os.path.dirname(__file__)") == "'/home/user'"
    assert value_of(box, "from pathlib import Path; Path(__file__).resolve().parent == Path.cwd()") == "True"


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_the_cells_definitions_reach_processes_that_are_not_forked(box, method):
    box.run_code(
        "import dataclasses, multiprocessing, os.path, threading\nfrom math import sqrt\n"
        "print('only once')\nSCALE, lock = 10, threading.Lock()\n"
        "@dataclasses.dataclass\nclass Point:\n    x: float = SCALE\nORIGIN = Point(1)\n"
        "def work(n): return 'replaced'\n"
        "def set_up(n):\n    global extra\n    extra = n"
    )
    cell = box.run_code(
        "def work(n): return Point(sqrt(n) * SCALE + ORIGIN.x + extra)\n"
        "if False:\n    def work(n): return 'never defined'\n"
        f"context = multiprocessing.get_context({method!r})\n"
        "with context.Pool(2, set_up, [0.5]) as pool: out = pool.map(work, [4, 9])\nout"
    )
    assert (cell.value, cell.stdout, cell.stderr) == ("[Point(x=21.5), Point(x=31.5)]", "", "")
    executor = "from concurrent.futures import ProcessPoolExecutor as E\n"
    executor += "with E(1, context) as e: out = e.submit(Point).result()\nout"
    assert value_of(box, executor) == "Point(x=10)"


def test_a_module_that_was_rewritten_is_called_stale_until_it_is_reloaded(box):
    box.write_file("price.py", "RATE = 1")
    assert box.run_code("import price, decimal; price.RATE").notes == []
    box.write_file("price.py", "RATE = 2")
    (note,) = box.run_code("import price; price.RATE").notes
    assert "changed since they were imported: price." in note
    reloaded = box.run_code("import importlib; importlib.reload(price).RATE")
    assert (reloaded.value, reloaded.notes) == ("2", [])
    box.write_file("shop/tax.py", "RATE = 1")
    (note,) = box.run_code(
        "from shop.tax import RATE; import time; time.sleep(0.05)\n!sed -i s/1/3/ shop/tax.py"
    ).notes
    assert "shop.tax" in note


def test_outputs_are_in_the_order_in_which_they_were_made(box):
    cell = box.run_code(
        "print('Vorher é'); display(1); print('After'); display(2); display(3)\n!echo end >&2"
    )
    assert [(output.kind, output.data) for output in cell.outputs] == [
        ("stdout", "Vorher é\n"),
        ("display", {"text/plain": "1"}),
        ("stdout", "After\n"),
        ("display", {"text/plain": "2"}),
        ("display", {"text/plain": "3"}),
        ("stderr", "end\n"),
    ]
    many = box.run_code("for n in range(200): print(n, end=''); display(n)").outputs
    assert [output.data for output in many] == [
        data for n in range(200) for data in (str(n), {"text/plain": str(n)})
    ]
    cut = box.run_code("print('a' * 9999); display(1); print('last')", max_output_bytes=100).outputs
    assert [output.kind for output in cut] == ["stdout", "display", "stdout"]
    assert cut[2].data == "last\n"
