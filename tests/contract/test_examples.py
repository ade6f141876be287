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
