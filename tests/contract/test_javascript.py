"""JavaScript cells."""

import pytest

from tests.support.guest import error_of, output_of, value_of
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


LATER = "const later = (ms) => new Promise((done) => setTimeout(done, ms));"


@pytest.mark.parametrize(
    "call",
    [
        "main()",
        "main().then(() => 7)",
        "main();\nlet after = 1",
        "void main();",
        "require('child_process').exec('true', () => console.log('done')); undefined",
        "if (require.main === module) { main().catch(console.error); }",
        "require('fs').readFile('/etc/hostname', () => console.log('done'))",
    ],
)
@pytest.mark.slow
def test_a_cell_waits_for_the_work_that_its_calls_began(box, call):
    cell = box.run_code(
        f"{LATER} async function main() {{ await later(300); console.log('done') }}\n{call}", JS
    )
    assert (cell.stdout, cell.error, cell.value) == ("done\n", None, "7" if "7" in call else None)


@pytest.mark.parametrize("wait", ["", "await later(50);"])
def test_a_rejection_is_the_cells_error_and_costs_no_variables(box, wait):
    box.run_code(f"const kept = 41; {LATER}", JS)
    error = error_of(box, f'async function main() {{ {wait} throw new Error("no rows") }}\nmain()', JS)
    assert (error.kind, error.message) == ("exception", "no rows")
    assert value_of(box, "kept + 1", JS) == "42"


def test_what_a_timer_prints_after_its_cell_comes_with_the_next_one(box):
    assert box.run_code("setTimeout(() => console.log('tick'), 300); 1", JS).stdout == ""
    output_of(box, "until grep -qs tick /var/log/vmpool/*.later; do sleep 0.05; done")
    cell = box.run_code("console.log('now')", JS)
    assert (cell.earlier_output, cell.stdout) == ("tick\n", "now\n")


def test_a_cell_runs_after_its_directory_was_deleted_or_its_streams_closed(box):
    box.run_code("const fs = require('fs'); fs.mkdirSync('/tmp/build'); process.chdir('/tmp/build')", JS)
    output_of(box, "rmdir /tmp/build")
    assert value_of(box, "require('os').EOL", JS) == "'\\n'"
    assert value_of(box, "import { sep } from 'node:path'; sep", JS) == "'/'"
    box.run_code("fs.closeSync(1)", JS)
    assert box.run_code("console.log('ok')", JS).stdout == "ok\n"


def test_a_module_that_was_rewritten_is_loaded_again(box):
    for rate in "12":
        box.write_file("a.cjs", f"exports.rate = {rate}")
        box.write_file("b.mjs", f"export const rate = {rate}")
        assert value_of(box, "import { rate } from './b.mjs'; rate + require('./a.cjs').rate", JS) == str(
            2 * int(rate)
        )


def test_typescript_runs_without_its_types(box):
    assert value_of(box, "const legs: number = 4; legs * 2", "typescript") == "8"
    value_of(box, "import os from 'node:os'; interface P { x: number }; enum Size { S = 3 }", "ts")
    assert (
        value_of(box, "const p: P = { x: Size.S }; await Promise.resolve<number>(p.x + os.EOL.length)", "ts")
        == "4"
    )
    error = error_of(box, "let a: = 1", "typescript")
    assert (error.name, "cell:1" in error.message) == ("SyntaxError", True)
