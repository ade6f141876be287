"""Python cells behave as in a notebook."""

import struct

import pytest

from tests.support.guest import error_of, value_of
from tests.support.wheels import WHEEL, tiny_wheel


def png_size(data):
    assert data.startswith(b"\x89PNG")
    return struct.unpack(">II", data[16:24])


@pytest.mark.lab
def test_a_cell_keeps_variables_and_gives_its_last_expression(box):
    assert value_of(box, "x = 6") is None
    assert value_of(box, "x * 7") == "42"
    assert value_of(box, "_ + 1") == "43"
    assert value_of(box, "x;") is None
    assert value_of(box, "") is None
    assert value_of(box, "'text'  # a comment\n\n") == "'text'"
    assert value_of(box, "\ufeffif x:\r\n    y = 2\r\ny") == "2"


def test_a_traceback_shows_the_lines_of_earlier_cells_and_no_wrapper(box):
    first = box.run_code("def share(n):\n    return 10 / n\nshare(4)")
    assert (first.value, first.stdout, first.displays) == ("2.5", "", [])
    error = error_of(box, "share(0)")
    assert (error.kind, error.name, error.state_lost) == ("exception", "ZeroDivisionError", False)
    assert 'File "<cell 1>", line 2, in share\n    return 10 / n' in error.traceback
    assert error.traceback.count("File ") == 2
    assert "\x1b" not in error.traceback


def test_odd_exceptions_are_reported_and_cost_no_variables(box):
    box.run_code("kept = 1")
    for code, name, shown in [
        ("x = (1,\n2 +* 3)", "SyntaxError", "line 2"),
        ("x = 1\n  y = 2", "IndentationError", "unexpected indent"),
        ("def f(): f()\nf()", "RecursionError", "maximum recursion depth"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt", "line 1"),
        ("class Bad(Exception):\n    def __str__(self): 1 / 0\nraise Bad", "Bad", "line 3"),
        ("class Mute:\n    def __repr__(self): raise ValueError('no repr')\nMute()", "ValueError", "no repr"),
        ("raise ValueError('\\udcff')", "ValueError", "\\udcff"),
        ("try: 1 / 0\nexcept Exception as e: raise KeyError(1) from e", "KeyError", "ZeroDivisionError"),
        ("raise ExceptionGroup('both', [OSError('a'), TypeError('b')])", "ExceptionGroup", "TypeError: b"),
        ("import asyncio\nawait asyncio.sleep(0)\n1 / 0", "ZeroDivisionError", "line 3"),
    ]:
        error = error_of(box, code)
        assert (error.kind, error.name) == ("exception", name)
        assert shown in error.traceback
        assert ".vmpool" not in error.traceback
    assert value_of(box, "kept") == "1"


def test_await_and_asyncio_run_work_in_one_interpreter(box):
    assert value_of(box, 'import asyncio; await asyncio.sleep(0, "a")') == "'a'"
    assert value_of(box, 'asyncio.run(asyncio.sleep(0, "b"))') == "'b'"
    assert value_of(box, "n = await asyncio.sleep(0, 1); asyncio.run(asyncio.sleep(0, n + 1))") == "2"
    box.run_code("await asyncio.sleep(0); task = asyncio.create_task(asyncio.sleep(0.01, n))")
    assert value_of(box, "await task") == "1"


def test_input_sees_the_end_of_file(box):
    assert error_of(box, 'kept = 1\ninput("City? ")').name == "EOFError"
    assert value_of(box, "import sys; kept, sys.stdin.read()") == "(1, '')"


def test_an_early_exit_ends_the_cell_and_not_the_interpreter(box):
    cell = box.run_code('rows = []; print("nothing to do"); raise SystemExit(2)')
    assert (cell.stdout, cell.error.kind, cell.error.exit_code) == ("nothing to do\n", "exit", 2)
    assert box.run_code("exit()").error is None
    assert error_of(box, "import sys; sys.exit('bad input')").message == "bad input"
    assert error_of(box, "import argparse; argparse.ArgumentParser().parse_args(['x'])").exit_code == 2
    assert value_of(box, "rows") == "[]"


@pytest.mark.parametrize(
    ("death", "named"),
    [("import ctypes; ctypes.string_at(0)", "SIGSEGV"), ("os._exit(9)", "code 9"), ("os.abort()", "SIGABRT")],
)
def test_a_dead_interpreter_is_named_and_replaced(box, death, named):
    cell = box.run_code(f"import os; open('runs', 'a').write('x'); print('before', flush=True); {death}")
    assert (cell.stdout, cell.error.kind, cell.error.state_lost) == ("before\n", "interpreter_died", True)
    assert named in cell.error.message
    assert "variables are lost" in cell.error.message
    assert value_of(box, "6 * 7, open('runs').read(), 'os' in dir()") == "(42, 'x', False)"


def test_a_death_between_cells_is_told_to_the_next_one(box):
    pid = value_of(box, "import os; os.getpid()")
    box.run_command(f"kill -9 {pid}; while [ -e /proc/{pid} ]; do sleep 0.01; done")
    cell = box.run_code("1")
    assert cell.value == "1"
    assert "SIGKILL" in cell.notes[0]


def test_a_cell_that_wrecks_its_process_does_not_wreck_the_next(box):
    for code in [
        "import sys; sys.stdout.close()",
        "import sys; sys.stdout = None",
        "import os; os.closerange(3, 256)",
        "import os; os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')",
        "import os; os.chdir('/home/user'); open('json.py', 'w').write('1 / 0'); os._exit(0)",
        "import os; os.fork() and os.wait()",
        "import sys; sys.setrecursionlimit(60)",
        "import builtins, os; builtins.open = builtins.exit = os.kill = os.getcwd = None",
        "import json; json.dumps = json.loads = None",
    ]:
        box.run_code(code)
        cell = box.run_code("print('fine'); 6 * 7")
        assert (cell.stdout, cell.value, cell.error) == ("fine\n", "42", None), code


def test_functions_and_classes_work_with_pickle_and_multiprocessing(box):
    box.run_code(
        "import dataclasses\n@dataclasses.dataclass\nclass Point: x: int\n"
        "def double(p): return Point(2 * p.x)"
    )
    assert value_of(box, "import pickle; pickle.loads(pickle.dumps(Point(1)))") == "Point(x=1)"
    pool = (
        "import multiprocessing as mp\n"
        "with mp.Pool(2) as pool: out = pool.map(double, [Point(1), Point(2)])\nout"
    )
    assert value_of(box, pool) == "[Point(x=2), Point(x=4)]"
    executor = (
        "from concurrent.futures import ProcessPoolExecutor as E\n"
        "with E(2) as e: out = e.submit(double, Point(4)).result()\nout"
    )
    assert value_of(box, executor) == "Point(x=8)"
    assert (
        value_of(box, "import inspect; inspect.getsource(double).strip()")
        == "'def double(p): return Point(2 * p.x)'"
    )


@pytest.mark.slow
@pytest.mark.parametrize(("prefix", "language"), [("%", "python"), ("!", "python"), ("", "bash")])
def test_a_package_is_usable_right_after_its_install(box, prefix, language):
    box.write_file(WHEEL, tiny_wheel())
    assert error_of(box, "kept = 1; import tinydemo").name == "ModuleNotFoundError"
    installed = box.run_code(f"{prefix}pip install --no-index ./{WHEEL}", language)
    assert "Successfully installed" in installed.stdout, installed
    assert value_of(box, "import tinydemo; tinydemo.answer + kept") == "43"


def test_a_module_is_importable_right_after_it_is_written(box):
    for number in range(5):
        assert value_of(
            box, f"open('m{number}.py', 'w').write('n = {number}'); import m{number}; m{number}.n"
        ) == str(number)


def test_the_commonest_notebook_lines_need_no_ipython(box):
    assert (
        box.run_code("name = 'a b'\nfor _ in range(2):\n    !echo {name} ${HOME}").stdout
        == "a b /home/user\n" * 2
    )
    assert box.run_code("%%bash\necho $((6 * 7))").stdout == "42\n"
    assert value_of(box, "%matplotlib inline\n%cd /tmp\nimport os; os.getcwd()") == "'/tmp'"
    assert value_of(box, 'text = """\n!not a command\n%nor this"""\n(7\n% 4, text.count("!"))') == "(3, 1)"
    box.run_code("import sys; sys.modules['IPython'] = None")
    assert "needs IPython" in error_of(box, "%timeit 1 + 1").message
    assert value_of(box, "lines = !printf 'a\\nb'\nlines") == "['a', 'b']"


def test_rich_results_follow_the_repr_conventions(box):
    box.run_code(
        "class Rich:\n    def _repr_html_(self): return '<b>é</b>'\n    def __repr__(self): return 'rich'"
    )
    cell = box.run_code("display(Rich(), 1); Rich()")
    rich = {"text/plain": "rich", "text/html": "<b>é</b>"}
    assert (cell.value, cell.displays) == ("rich", [rich, {"text/plain": "1"}, rich])
    assert box.run_code("Rich").displays == []
    flood = box.run_code("for i in range(600): display(i)")
    assert len(flood.displays) == 512
    assert "displays were dropped" in flood.notes[0]


@pytest.mark.slow
def test_each_figure_comes_back_once_and_none_is_blank(box):
    first = box.run_code(
        'import matplotlib.pyplot as plt; plt.bar(["a", "b"], [3, 5]); plt.show(); plt.savefig("bars.png")'
    )
    second = box.run_code("1 + 1")
    third = box.run_code(
        "plt.figure(figsize=(2, 2)); plt.plot([1, 4]); plt.figure(figsize=(6, 2)); plt.plot([4, 1])"
    )
    assert [len(cell.displays) for cell in (first, second, third)] == [1, 0, 2]
    narrow, wide = (png_size(display["image/png"])[0] for display in third.displays)
    assert narrow < wide
    assert int(value_of(box, "from PIL import Image; len(Image.open('bars.png').getcolors(1 << 16))")) > 2
    assert len(box.run_code("figure, axes = plt.subplots(); axes.plot([1]); figure").displays) == 1
    assert box.run_code("plt.figure();").displays == []


@pytest.mark.slow
def test_images_and_data_frames_come_back_in_their_own_forms(box):
    (image,) = box.run_code("from PIL import Image; Image.new('RGB', (30, 20), 'red')").displays
    assert png_size(image["image/png"]) == (30, 20)
    table = box.run_code("import pandas as pd; pd.DataFrame({f'column{i}': [i] for i in range(12)})")
    assert table.value.splitlines()[0].split() == [f"column{i}" for i in range(12)]
    assert "<table" in table.displays[0]["text/html"]
    assert (
        value_of(box, "pd.DataFrame({'a': [7]}).to_excel('a.xlsx'); int(pd.read_excel('a.xlsx').a[0])") == "7"
    )
    (shown,) = box.run_code(
        "from IPython.display import Markdown, display; display(Markdown('# Hi'))"
    ).displays
    assert shown["text/markdown"] == "# Hi"


def test_the_plain_path_loads_nothing_heavy(box):
    heavy = "{'asyncio', 'numpy', 'matplotlib', 'pandas', 'PIL', 'IPython', 'subprocess'}"
    assert value_of(box, f"import sys; print(1); sorted({heavy} & sys.modules.keys())") == "[]"


def test_contexts_are_independent(box):
    box.run_code("x = 'default'")
    box.run_code("x = 'other'", context="other")
    busy = box.start_code("while True: __import__('time').sleep(0.05)", context="busy")
    assert value_of(box, "x") == "'default'"
    assert value_of(box, "x", context="other") == "'other'"
    box.close_context("other")
    assert error_of(box, "x", context="other").name == "NameError"
    box.close_context("busy")
    assert busy.wait().error.state_lost


def test_bash_runs_as_a_command(box):
    cell = box.run_code("echo out; echo err >&2; exit 3", "bash")
    assert (cell.stdout, cell.stderr, cell.error.kind, cell.error.exit_code) == ("out\n", "err\n", "exit", 3)
