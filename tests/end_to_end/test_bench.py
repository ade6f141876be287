"""`vmpool bench` runs, and its arithmetic is right. Its timings are never tested."""

import json

import pytest

from tests.support.assets import NATS
from vmpool.bench.figures import Figure, Goal, Results, Series
from vmpool.bench.report import as_markdown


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
