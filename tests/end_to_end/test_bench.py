"""`vmpool bench` runs, and its arithmetic is right. Its timings are never tested."""

import json

import pytest

from tests.support.assets import NATS
from vmpool.bench.figures import Figure, Goal, Results, Series
from vmpool.bench.report import as_markdown, stolen_time


@pytest.mark.timeout(300)
def test_the_quick_benchmark_writes_a_table_json_and_plots(make_daemon, tmp_path):
    unstarted = make_daemon()
    unstarted.env["PATH"] += f":{NATS.require()}"
    # It runs every measure, which takes most of the time that one command usually gets.
    done = unstarted.cli("bench", "--quick", "--output", tmp_path, timeout=280)
    assert done.returncode == 0, done.stderr
    assert done.stdout == (tmp_path / "report.md").read_text()
    results = json.loads((tmp_path / "results.json").read_text())
    assert len(results["figures"]) >= 16
    assert "A cell through another node" in done.stdout
    assert results["curve"]
    assert results["payloads"]
    assert {path.name for path in tmp_path.glob("*.svg")} == {"latency.svg", "load.svg"}
    assert list(unstarted.home.glob("bench-*")) == []
    assert "Use any of: fresh" in unstarted.cli("bench", "--only", "nothing").stderr


def test_a_goal_that_is_missed_says_so():
    ours, baseline = Series("ours", "ms", list(range(100, 0, -1))), Series("theirs", "ms", [100, 200, 900])
    goals = [Goal("at most", 0.3), Goal("at most", 0.4, rank=95), Goal("faster", 5)]
    report = as_markdown(Results({}, [Figure(ours, baseline, goals)]))
    assert "| 50.0 / 95.0 / 99.0 ms |" in report
    assert "| 0.25x, 0.47x **missed**, 4.00x faster **missed** |" in report


def test_stolen_time_is_a_share_of_the_time_that_was_not_idle():
    before = "cpu  100 0 100 5000 10 0 0 50 0 0\ncpu0 1 1 1 1 1 1 1 1 0 0\n"
    busy, calm = (stolen_time(before, f"cpu  140 5 110 9000 99 2 3 {ticks} 0 0\n") for ticks in (90, 51))
    assert (busy.split()[0], "too much" in busy) == ("40%", True)
    assert (calm.split()[0], "too much" in calm) == ("2%", False)
    assert stolen_time(before, before).startswith("0% ")
