"""Metrics, alert rules, traces and `vmpool top`."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx2
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.assets import CHECKOUT, PROMTOOL
from tests.support.cluster import SECRET
from tests.support.daemon import VMPOOL, free_port, wait_until
from vmpool import AtCapacity

ALERTS = CHECKOUT / "deploy/alerts.yml"


def promtool(*arguments, **options):
    done = subprocess.run(
        [PROMTOOL.require() / "promtool", *arguments], capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_metrics_count_what_happened_and_cover_the_alerts_and_the_docs(make_daemon, tmp_path):
    # Only a node has every metric. This one's NATS never answers.
    (secret := tmp_path / "secret").write_text(SECRET)
    alone = {"nats": f"nats://127.0.0.1:{free_port()}", "secret_file": str(secret), "listen": "127.0.0.1:0"}
    daemon = make_daemon(server={"listen": "127.0.0.1:0"}, quota={"max_sandboxes": 3}, cluster=alone).start()
    headers = {"Authorization": f"Bearer {daemon.token('--metrics')}"}
    wait_until(lambda: daemon.pool()["settled"])
    with daemon.client(daemon.token("--tenant", "shop")) as client:
        boxes = [client.create() for _ in range(3)]
        with pytest.raises(AtCapacity):
            client.create()
        boxes[0].pause()
        os.kill(daemon.record_of(boxes[1])["pid"], signal.SIGKILL)
        wait_until(lambda: client.status()["sandboxes"] == 1 and daemon.pool()["settled"])
        ready = daemon.pool()["ready"]
    text = httpx2.get(daemon.http("/metrics"), headers=headers, trust_env=False).text
    promtool("check", "metrics", input=text)
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    found = {
        (sample.name.removeprefix("vmpool_"), *sample.labels.values()): sample.value for sample in samples
    }
    hits, misses = (found["claims_total", outcome, "default"] for outcome in ("hit", "miss"))
    assert (hits >= 1, hits + misses, found["claim_seconds_count", "default"]) == (True, 3, 3)
    assert found["restore_seconds_count", "default"] >= 2 + ready
    assert (found["pool_ready", "default"], found["pool_waiting", "default"]) == (ready, 0)
    assert found["call_failures_total", "AtCapacity", "quota"] == found["sandbox_ends_total", "crashed"] == 1
    assert (found["tenant_claims_total", "shop"], found["tenant_sandboxes", "shop"]) == (3, 1)
    assert found["tenant_memory_bytes", "shop"] == found[("memory_promised_bytes",)] == 512 << 20
    assert found["tenant_stored_bytes", "shop"] > 1 << 20
    assert (found[("nats_up",)], found["cluster_nodes", "serving"]) == (0, 1)
    served = set(re.findall(r"# TYPE (vmpool_\w+)", text))
    assert {name.removesuffix("_bucket") for name in re.findall(r"vmpool_\w+", ALERTS.read_text())} <= served
    manual = (CHECKOUT / "docs/operations.md").read_text()
    assert [name for name in served if f"`{name.removeprefix('vmpool_')}`" not in manual] == []


def test_the_alert_rules_load_and_fire(tmp_path):
    def claims(outcome, step):
        return {"series": f'vmpool_claims_total{{pool="p",outcome="{outcome}"}}', "values": f"0+{step}x40"}

    summary = "A fifth of the claims on p wait. Raise min_ready, or add a host."
    alert = {"exp_labels": {"pool": "p", "severity": "warning"}, "exp_annotations": {"summary": summary}}
    tests = [
        {
            "interval": "1m",
            "input_series": [claims("hit", 10), claims("miss", misses)],
            "alert_rule_test": [{"eval_time": "30m", "alertname": "VmpoolPoolRunsDry", "exp_alerts": alerts}],
        }
        for misses, alerts in ((1, []), (5, [alert]))
    ]
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": tests}))
    promtool("test", "rules", tmp_path / "test.yml")


def test_spans_reach_a_collector_inside_the_callers_trace_and_hold_no_code(make_daemon):
    received = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    caller = """
import sys, vmpool
from opentelemetry import propagate
from opentelemetry.sdk.trace import TracerProvider
with TracerProvider().get_tracer("app").start_as_current_span("app") as span:
    vmpool.Client(sys.argv[1]).run_code("private = 1", env={"KEY": "private"})
    print(f"{span.get_span_context().trace_id:032x}")
"""
    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, args=(0.01,)).start()
        try:
            traces = {"endpoint": f"http://127.0.0.1:{collector.server_port}"}
            daemon = make_daemon({"default": {"min_ready": 0}}, traces=traces).start()
            trace_id = subprocess.check_output([sys.executable, "-c", caller, daemon.url], text=True).strip()
            daemon.stop()
        finally:
            collector.shutdown()
    assert {path for path, _ in received} == {"/v1/traces"}
    assert not any(b"private" in body for _, body in received)
    batches = (ExportTraceServiceRequest.FromString(body).resource_spans[0] for _, body in received)
    spans = {span.name: span for batch in batches for scope in batch.scope_spans for span in scope.spans}
    run, wait = spans["run_code"], spans["wait for a clone"]
    assert (run.trace_id.hex(), wait.parent_span_id) == (trace_id, run.span_id)
    assert {field.key for field in run.attributes} == {"vmpool.tenant", "vmpool.sandbox", "vmpool.pool"}
    assert spans["start a clone"].trace_id != run.trace_id


def test_top_shows_the_busiest_first_keeps_labels_as_text_and_restores_the_terminal(daemon, client):
    with client.create() as idle, client.create(labels={"name": "\x1b]0;title\a"}) as busy:
        busy.run_code("held = b'm' * (100 << 20)")
        busy.start("while :; do :; done")
        first, second = (line.split() for line in daemon.cli("top").stdout.splitlines()[-2:])
        assert (first[0], second[0]) == (busy.id, idle.id)
        assert (float(first[5]) > 100, first[6], first[-1]) == (True, "MiB", r"name=\x1b]0;title\x07")
        screen, terminal = pty.openpty()
        with subprocess.Popen([*VMPOOL, "top", "--interval", "0.1"], env=daemon.env, stdout=terminal) as top:
            os.close(terminal)
            shown = b""
            while shown.count(busy.id.encode()) < 2:
                shown += os.read(screen, 1 << 16)
            top.send_signal(signal.SIGINT)
            while not shown.endswith(b"\x1b[?1049l"):
                shown += os.read(screen, 1 << 16)
        os.close(screen)
        assert top.returncode == 0
