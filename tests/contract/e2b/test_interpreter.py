"""The code interpreter, through E2B's SDK."""

import base64

import pytest
from e2b import NotFoundException, SandboxException, TimeoutException

from vmpool.deadlines import SCALE

pytestmark = pytest.mark.slow


def printed(notebook, code, **options):
    done = notebook.run_code(code, **options)
    assert done.error is None, done
    return "".join(done.logs.stdout)


@pytest.mark.lab
def test_cells_keep_their_state_and_give_output_values_and_errors(notebook):
    first = notebook.run_code("import sys; x = 41; print(1); print('\u2028é', file=sys.stderr); 'text'")
    assert (first.logs.stdout, first.logs.stderr, first.text) == (["1\n"], ["\u2028é\n"], "text")
    second = notebook.run_code("x + 1")
    assert (second.text, first.execution_count, second.execution_count) == ("42", 1, 2)
    assert printed(notebook, "!pwd; sudo id -un") == "/home/user\nroot\n"
    failed = notebook.run_code("1 / 0")
    assert (failed.error.name, failed.error.value, failed.results) == (
        "ZeroDivisionError",
        "division by zero",
        [],
    )
    assert "1 / 0" in failed.error.traceback
    assert notebook.run_code("import os; os._exit(3)").error.name == "InterpreterDied"
    assert notebook.run_code("x").error.name == "NameError"


def test_output_and_displays_arrive_while_the_cell_runs(notebook, daemon, api_key):
    cell = """
import os, time
for step, show in enumerate((print, display)):
    show(step)
    while not os.path.exists(f"seen-{step}"): time.sleep(0.01)
"""
    with daemon.client(api_key) as client:
        same = client.get(notebook.sandbox_id)
        done = notebook.run_code(
            cell,
            on_stdout=lambda message: same.write_file(f"seen-{message.line.strip()}", ""),
            on_result=lambda result: same.write_file(f"seen-{result.text}", ""),
        )
    assert (done.error, [result.is_main_result for result in done.results]) == (None, [False])


@pytest.mark.parametrize(
    ("language", "keep", "show"),
    [
        ("python", "import os; x = 'kept'", "print(x, os.environ['KEPT'], os.environ.get('ONCE', '-'))"),
        ("js", "let x = await 'kept'", "console.log(x, process.env.KEPT, process.env.ONCE ?? '-')"),
        ("bash", 'declare x=kept; f() { echo $x $KEPT "${ONCE:--}"; }', "f"),
    ],
)
def test_each_language_has_state_and_variables_for_one_cell(notebook, language, keep, show):
    printed(notebook, keep, language=language)
    assert (
        printed(notebook, show, language=language, envs={"KEPT": "cell", "ONCE": "it's"})
        == "kept cell it's\n"
    )
    assert printed(notebook, show, language=language) == "kept sandbox -\n"


def test_contexts_are_made_listed_restarted_and_removed(notebook):
    made = [notebook.create_code_context("/tmp", language) for language in ("python", "javascript", "bash")]
    python, javascript, bash = made
    listed = [(context.language, context.cwd) for context in notebook.list_code_contexts()]
    assert listed == [
        ("python", "/home/user"),
        ("javascript", "/home/user"),
        *((c.language, "/tmp") for c in made),
    ]
    assert notebook.run_code("import os; x = 1; os.getcwd()", context=python).text == "/tmp"
    assert notebook.run_code("process.cwd()", context=javascript).text == "/tmp"
    assert notebook.run_code("pwd; (exit 3)", context=bash).error.value == "3"
    assert notebook.run_code("x").error.name == "NameError"
    notebook.restart_code_context(python)
    assert notebook.run_code("import os; os.getcwd(), 'x' in dir()", context=python).text == "('/tmp', False)"
    notebook.remove_code_context(python)
    for call in (
        notebook.remove_code_context,
        notebook.restart_code_context,
        lambda c: notebook.run_code("", context=c),
    ):
        with pytest.raises(NotFoundException):
            call(python)
    with pytest.raises(SandboxException, match="no directory"):
        notebook.create_code_context("/missing")
    with pytest.raises(SandboxException, match="Use python, javascript, typescript or bash"):
        notebook.run_code("1", language="java")


@pytest.mark.parametrize(
    ("language", "keep", "wait", "show"),
    [
        ("python", "import time; x = 42", "time.sleep(1000)", "print(x)"),
        ("bash", "x=42", "sleep 1000; x=0", "echo $x"),
    ],
)
def test_a_cell_that_is_out_of_time_is_interrupted_and_its_context_kept(notebook, language, keep, wait, show):
    printed(notebook, keep, language=language)
    with pytest.raises(TimeoutException):
        notebook.run_code(wait, language=language, timeout=SCALE)
    assert printed(notebook, show, language=language) == "42\n"


def test_signs_of_life_do_not_put_off_a_time_out(notebook):
    with pytest.raises(TimeoutException):
        notebook.run_code("import time; time.sleep(20)", timeout=6)


def test_rich_results_carry_their_data(notebook):
    def result_of(code):
        done = notebook.run_code(code)
        assert done.error is None, done
        (result,) = done.results
        return result

    assert result_of("{'a': [1, float('nan')], 2: None}").json == {"a": [1, None], "2": None}
    assert result_of("loop = []; loop.append(loop); loop").formats() == ["text"]
    table = result_of(
        "import pandas as pd; pd.DataFrame({'n': [1, 2], 'on': pd.to_datetime(['2024-01-02', None])})"
    )
    assert (table.data, table.is_main_result) == ({"n": [1, 2], "on": ["2024-01-02T00:00:00", None]}, True)
    assert "<table" in table.html
    image = result_of("from PIL import Image; Image.new('RGB', (4, 4)).save('a.png')")
    assert base64.b64decode(image.png).startswith(b"\x89PNG")
    assert result_of("from IPython.display import Markdown; Markdown('# é')").markdown == "# é"
    raw = {"application/json": "{not json", "application/x+json": {"a": "\n"}, "text/csv": "a,b"}
    assert result_of(f"display({raw}, raw=True)").extra == {
        "application/x+json": {"a": "\n"},
        "text/csv": "a,b",
    }


def test_charts_carry_their_data(notebook):
    def chart_of(code):
        done = notebook.run_code(f"{code}\nplt.show()")
        assert done.error is None, done
        (result,) = done.results
        assert base64.b64decode(result.png).startswith(b"\x89PNG")
        return result.chart

    def rows(chart):
        return chart.type.value, [tuple(vars(element).values()) for element in chart.elements]

    printed(notebook, "import datetime, numpy as np, pandas as pd, matplotlib.pyplot as plt")
    line = chart_of(
        "plt.plot([1, 2], [10, 100], label='up'); plt.plot([1], [np.nan]); plt.axhline(5)\n"
        "plt.yscale('log'); "
        "plt.title('Speed'); plt.xlabel('Time (s)'); plt.ylabel('Way [m]')"
    )
    assert rows(line) == ("line", [("up", [(1, 10), (2, 100)]), ("Line 1", [(1, None)])])
    assert (line.title, line.x_label, line.x_unit, line.y_unit, line.y_scale) == (
        "Speed",
        "Time (s)",
        "s",
        "m",
        "log",
    )
    assert len(line.x_ticks) == len(line.x_tick_labels) > 1
    dated = chart_of("plt.plot([datetime.date(2024, 1, 2), datetime.date(2024, 1, 9)], ['low', 'high'])")
    assert (dated.x_scale, dated.y_scale) == ("datetime", "categorical")
    assert dated.elements[0].points[1] == ("2024-01-09T00:00:00", "high")
    monthly = chart_of("pd.Series([1, 2], pd.date_range('2024-01', periods=2, freq='MS')).plot()")
    assert monthly.elements[0].points[1] == ("2024-02-01T00:00:00", 2)
    assert rows(chart_of("plt.scatter([1, 2], [3, 4], c=[1, 2]); plt.colorbar()")) == (
        "scatter",
        [("Group 0", [(1, 3), (2, 4)])],
    )
    bars = ("bar", [("a", 1, "x"), ("b", 2, "x"), ("a", 3, "y"), ("b", 4, "y")])
    for kind in ("bar", "barh"):
        assert rows(chart_of(f"pd.DataFrame({{'x': [1, 2], 'y': [3, 4]}}, ['a', 'b']).plot.{kind}()")) == bars
    assert rows(chart_of("plt.bar(['a', 'b'], [5, -6])")) == (
        "bar",
        [("a", 5, "Group 0"), ("b", -6, "Group 0")],
    )
    assert rows(chart_of("plt.pie([1, 3], labels=['a', 'b'])")) == ("pie", [("a", 90, 1), ("b", 270, 1)])
    for options in ("", "vert=False, patch_artist=True"):
        boxes = chart_of(f"plt.boxplot([[1, 2, 3, 4, 100]], tick_labels=['a'], {options})")
        assert rows(boxes) == ("box_and_whisker", [("a", 1, 2, 3, 4, 4, [100])])
    both = chart_of("f, (a, b) = plt.subplots(2); f.suptitle('Two'); a.plot([1]); b.imshow([[1]])")
    assert (both.title, [part.type.value for part in both.elements]) == ("Two", ["line", "unknown"])


@pytest.mark.slow
def test_a_table_whose_data_is_too_large_is_shown_and_says_so(notebook):
    done = notebook.run_code("import pandas; pandas.DataFrame({'n': range(300_000)})")
    assert (done.results[0].data, "299999" in done.results[0].text) == (None, True)
    assert "shown without its data" in "".join(done.logs.stderr)
