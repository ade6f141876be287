"""`vmpool batch`, and where a batch's time went."""

import json
import signal
import subprocess

import httpx2

from tests.support.batches import in_turn, program
from tests.support.daemon import VMPOOL, wait_until

QUICK = ("--isolation", "process", "-j", "1")


def results_in(text):
    return [json.loads(line) for line in text.splitlines()]


def test_each_line_gets_a_result_and_a_bad_one_is_named(daemon):
    lines = [
        '"print(6 * 7)"',
        "{not json",
        "",
        '{"id": "b", "code": "import f; exit(f.n + int(input()))", "stdin": "3", "files": {"f.py": "n = 2"}}',
        '{"code": "1", "timeout": 3}',
        '{"code": 5}',
        '{"code": "print(chr(27))\\nwhile True: pass"}',
    ]
    done = daemon.cli("batch", "-", "--timeout", "1", *QUICK, input="\n".join(lines))
    results = results_in(done.stdout)
    assert [(result["line"], result["verdict"]) for result in results] == [
        (1, "passed"),
        (2, "not judged"),
        (4, "failed"),
        (5, "not judged"),
        (6, "not judged"),
        (7, "timed out"),
    ]
    assert (results[0]["stdout"], results[2]["id"], results[2]["exit_code"]) == ("42\n", "b", 5)
    assert results[0]["usage"]["wall_s"] > 0 and "\x1b" not in done.stdout
    for words in ("line 2: The line is not JSON", "line 5: There is no field `timeout`", "line 6: Bad code"):
        assert words in done.stderr
    assert done.returncode == 1 and "3 not judged, 1 passed" in done.stderr


def test_an_interrupted_run_goes_on_where_it_stopped_and_only_for_the_same_input(daemon, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    codes = ["import os; print(os.urandom(8).hex())", "import time; time.sleep(3)", "print(3)"]
    source.write_text("\n".join(map(json.dumps, codes)))
    command = ("batch", source, "-o", target, *QUICK)
    with subprocess.Popen([*VMPOOL, *command], env=daemon.env, stderr=subprocess.PIPE, text=True) as first:
        kept = wait_until(lambda: target.exists() and target.read_text())
        first.send_signal(signal.SIGINT)
        assert "1 passed so far" in first.communicate()[1] and first.returncode == 130
    target.write_text(kept + '{"line": 2, "id": nu')
    assert daemon.cli(*command).returncode == 0
    whole = target.read_text()
    assert whole.startswith(kept) and [result["line"] for result in results_in(whole)] == [1, 2, 3]
    source.write_text('"print(0)"\n')
    assert "no result for this input" in daemon.cli(*command).stderr and target.read_text() == whole


def test_a_remote_admin_finds_ended_sandboxes_by_label_with_their_usage(daemon, client):
    labels = {"run": 'se"ven語'}
    results = in_turn(client, "sum(range(3_000_000))", "1", labels=labels)
    results += in_turn(client, "1", isolation="sandbox", labels=labels)
    wait_until(lambda: not client.list(labels=labels))
    remote = daemon.env | {
        "VMPOOL_URL": daemon.http(),
        "VMPOOL_TOKEN": daemon.token("--admin"),
        "VMPOOL_HOME": "/absent",
    }
    show = ("audit", "show", "--label", f"run={labels['run']}")
    found = results_in(daemon.cli(*show, "--json", env=remote).stdout)
    assert found == results_in(daemon.cli(*show, "--json").stdout)
    assert [(box["runs"], box["ended"]) for box in found] == [(2, "killed"), (1, "killed")]
    assert found[0]["usage"]["wall_s"] == round(results[0].usage.wall_s + results[1].usage.wall_s, 6)
    assert found[1]["usage"] == vars(results[2].usage)
    latest = daemon.cli(*show, "-n", "1", env=remote)
    assert found[1]["id"] in latest.stdout and "1 earlier sandboxes" in latest.stderr
    assert "run_program" in daemon.cli("audit", "show", found[1]["id"], env=remote).stdout
    assert "admin" in daemon.cli(*show, env=remote | {"VMPOOL_TOKEN": daemon.token()}).stderr


def test_metrics_count_calls_time_outs_kills_and_deaths(make_daemon):
    daemon = make_daemon(server={"listen": "127.0.0.1:0"}).start()
    with daemon.client() as client:
        in_turn(
            client, program("while True: pass", timeout_s=0.2), program("b'x' * 10**8", memory_mib=40), "1"
        )
        client.run_code("import os; os._exit(1)")
    headers = {"Authorization": f"Bearer {daemon.token('--admin')}"}
    lines = httpx2.get(daemon.http("/metrics"), headers=headers, trust_env=False).text.splitlines()
    for kind in ("timeout", "out_of_memory", "interpreter_died"):
        assert f'vmpool_work_failures_total{{kind="{kind}"}} 1.0' in lines
    assert 'vmpool_call_seconds_count{method="run_program"} 3.0' in lines
