"""Harbor's own command runs a task in vmpool, with its agent Terminus and a scripted model."""

import json
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import vmpool
from tests.support.assets import HARBOR
from tests.support.namespaces import Namespace

pytestmark = [pytest.mark.slow, pytest.mark.conda]

TASK = {
    "instruction.md": "Write two more than the number in the file base to the file answer.",
    "task.toml": '[environment]\nmemory_mb = 600\nnetwork_mode = "no-network"\n',
    "environment/Dockerfile": "FROM scratch\nADD debian.tar /\nWORKDIR /task\nRUN echo 40 >base\n",
    "tests/test.sh": '#!/bin/bash\n[ "$(cat answer)" = 42 ]\necho $((! $?)) >/logs/verifier/reward.txt\n',
}


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_first = len(asked["messages"]) == 1
        commands = [{"keystrokes": "echo $(($(cat base) + 2)) | tee answer\n", "duration": 1}] * is_first
        has_seen = any("\n42\n" in str(message["content"]) for message in asked["messages"][1:])
        said = {"analysis": "", "plan": "", "commands": commands, "task_complete": has_seen}
        choice = {"message": {"role": "assistant", "content": json.dumps(said)}, "finish_reason": "stop"}
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        body = json.dumps({"id": "1", "model": "scripted", "choices": [choice], "usage": usage}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def offline():
    """A network of only its own loopback, where the model listens."""
    namespace = Namespace()
    with namespace.entered():
        server = ThreadingHTTPServer(("127.0.0.1", 8000), Model)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield namespace
    server.shutdown()
    server.server_close()
    namespace.close()


def test_tasks_with_their_own_dockerfiles_run_to_a_score(make_daemon, offline, tmp_path):
    changes = {
        "solved": {},
        "wrong": {"environment/Dockerfile": TASK["environment/Dockerfile"] + "RUN true\n"}
        | {"tests/test.sh": TASK["tests/test.sh"].replace("42", "43")},
        "broken": {"environment/Dockerfile": "FROM scratch\nRNU true\n"},
    }
    for task, own in changes.items():
        for name, text in (TASK | own).items():
            (file := tmp_path / "tasks" / task / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        shutil.copy(HARBOR.require() / "debian.tar", tmp_path / "tasks" / task / "environment")
    daemon = make_daemon({"default": {"min_ready": 0, "max_memory_mib": 1024}}).start()
    env = {
        "HOME": str(tmp_path),
        "PYTHONPATH": str(Path(vmpool.__file__).parent.parent),
        "PYTHONDONTWRITEBYTECODE": "1",
        "VMPOOL_URL": daemon.url,
        "VMPOOL_TOKEN": daemon.token("--allow-build"),
        "HARBOR_TELEMETRY": "0",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "OPENAI_API_KEY": "none",
    }
    argv = [
        HARBOR.require() / "tree/bin/python",
        HARBOR.require() / "tree/bin/harbor",
        "run",
        "--yes",
        "--path=tasks",
        "--jobs-dir=jobs",
    ]
    argv += [
        "--env=vmpool.integrations.harbor:VmpoolEnvironment",
        "--agent=terminus-2",
        "--model=openai/scripted",
    ]
    for option in ("api_base=http://127.0.0.1:8000", "record_terminal_session=false", "max_turns=20"):
        argv += ["--agent-kwarg", option]
    with offline.entered():
        done = subprocess.run(argv, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    trials = [json.loads(file.read_text()) for file in tmp_path.glob("jobs/*/*/result.json")]
    outcomes = {
        trial["task_name"]: (trial["exception_info"] or {}).get("exception_message")
        or trial["verifier_result"]["rewards"]["reward"]
        for trial in trials
    }
    assert "line 2, `RNU true`" in outcomes.pop("broken")
    assert outcomes == {"solved": 1, "wrong": 0}
    with daemon.client() as client:
        assert client.list() == []
