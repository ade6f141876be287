"""JavaScript cells."""

from tests.support.guest import error_of, value_of
from vmpool.deadlines import SCALE

JS = "javascript"


def test_top_level_await_and_import_keep_their_names(box):
    assert (
        value_of(box, 'import os from "node:os"; const n = await Promise.resolve(os.EOL.length)', JS) is None
    )
    assert value_of(box, "n + 1", JS) == "2"
    box.write_file("mine.mjs", "export const half = (x) => x / 2; export default 8")
    assert value_of(box, 'import eight, { half as h } from "./mine.mjs"; h(eight)', JS) == "4"
    assert (
        value_of(box, 'import * as path from "path"; path.basename(require("os").homedir())', JS) == "'user'"
    )
    assert value_of(box, '(await import("node:util")).format("%d", n)', JS) == "'1'"
    assert value_of(box, "const n = 5; class A { x = n }; new A()", JS) == "A { x: 5 }"
    assert value_of(box, "[1n, NaN, null, 'é']", JS) == "[ 1n, NaN, null, 'é' ]"


def test_an_exit_is_reported_and_the_next_cell_runs(box):
    cell = box.run_code("let kept = 1; console.log('bye'); process.exit(2); console.log('never')", JS)
    assert (cell.stdout, cell.error.kind, cell.error.exit_code) == ("bye\n", "exit", 2)
    assert value_of(box, "kept", JS) == "1"
    assert error_of(box, "process.kill(process.pid, 'SIGKILL')", JS).state_lost
    assert value_of(box, "6 * 7", JS) == "42"


def test_errors_name_the_line_of_the_cell(box):
    error = error_of(box, "function f() {\n  null.x\n}\nf()", JS)
    assert error.name == "TypeError"
    assert "cell-1:2" in error.traceback
    assert "runner.js" not in error.traceback
    assert error_of(box, "let = = 1", JS).name == "SyntaxError"
    assert error_of(box, "await Promise.reject(new RangeError('no'))", JS).name == "RangeError"
    assert error_of(box, "throw 'plain'", JS).message == "'plain'"
    assert "no export named 'nope'" in error_of(box, 'import { nope } from "node:os"', JS).message


def test_all_output_belongs_to_its_cell(box):
    cell = box.run_code(
        "for (let i = 0; i < 5000; i++) console.log('語'.repeat(50)); console.error('last')", JS
    )
    assert (cell.stdout, cell.stderr) == (("語" * 50 + "\n") * 5000, "last\n")
    assert box.run_code("1", JS).stdout == ""


def test_a_time_out_stops_loops_and_waits_and_keeps_variables(box):
    box.run_code("let kept = 41, late = false", JS)
    wait = f"await new Promise((done) => setTimeout(done, {600 * SCALE})); late = true"
    for code in ("while (true) {}", wait, "await new Promise(() => {})"):
        error = error_of(box, code, JS, timeout_s=0.3 * SCALE)
        assert (error.kind, error.state_lost) == ("timeout", False), code
    assert (
        value_of(box, f"await new Promise((done) => setTimeout(done, {400 * SCALE})); [kept + 1, late]", JS)
        == "[ 42, false ]"
    )
