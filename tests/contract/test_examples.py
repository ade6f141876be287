import gzip
import json
import subprocess
import sys

import pytest

from tests.support.assets import CHECKOUT
from vmpool.deadlines import SCALE

pytestmark = pytest.mark.slow


@pytest.fixture
def watched(make_daemon):
    yield (own := make_daemon().start())
    own.stop()
    assert own.audit("start")
    assert own.audit("alert") == []


def words_from(daemon, *argv):
    return subprocess.check_output(
        [sys.executable, *argv], cwd=CHECKOUT / "examples", env=daemon.env, text=True
    ).split()


def test_a_csv_becomes_a_chart(watched, tmp_path):
    printed = words_from(watched, "chart_from_csv.py", "sales.csv", tmp_path / "chart.png")
    assert printed == ["North", "255", "South", "175", "West", "115"]
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_a_hundred_programs_get_their_grades(watched):
    printed = words_from(watched, "grade_programs.py", str(20 * SCALE))
    assert dict(zip(printed[1::2], map(int, printed[::2]), strict=True)) == {
        "correct": 90,
        **dict.fromkeys(("wrong", "exception", "timeout", "interpreter_died", "out_of_memory"), 2),
    }


def test_samples_in_humanevals_format_get_their_pass_at_k(watched, tmp_path):
    problems = [
        {
            "task_id": f"T/{number}",
            "prompt": "def add(x):\n",
            "entry_point": "add",
            "test": f"def check(candidate):\n    assert candidate(1) == {number + 1}\n",
        }
        for number in (1, 2)
    ]
    bodies = {
        "T/1": ["return x + 1", "return x", "exit(0)", "return 2"],
        "T/2": ["return x + 2", "(", "0", "1"],
    }
    samples = [{"task_id": task, "completion": f"    {body}"} for task in bodies for body in bodies[task]]
    (tmp_path / "p.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, problems)).encode()))
    (tmp_path / "s.jsonl").write_text("\n".join(map(json.dumps, samples)))
    options = ("--isolation", "process", "--timeout", str(10 * SCALE), "-k", "1", "2", "5")
    printed = words_from(watched, "pass_at_k.py", tmp_path / "p.jsonl.gz", tmp_path / "s.jsonl", *options)
    assert " ".join(printed) == "3 of 8 samples pass pass@1 0.3750 pass@2 0.6667"
