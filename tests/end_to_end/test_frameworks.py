"""Agent frameworks, with their default settings and a scripted model, finish a job with a slow cell in it."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.assets import FRAMEWORKS
from tests.support.daemon import VMPOOL


def test_each_framework_gets_every_result(daemon):
    def run(name):
        env = daemon.env | {"PYTHONPATH": str(FRAMEWORKS.require()), "FASTMCP_CHECK_FOR_UPDATES": "off"}
        argv = [sys.executable, Path(__file__).with_name("frameworks") / name, "20", *VMPOOL, "mcp"]
        return subprocess.run(argv, env=env, capture_output=True, text=True)

    with ThreadPoolExecutor() as threads:
        for done in threads.map(run, ["openai_agents.py", "pydantic_agent.py"]):
            assert done.returncode == 0, done.stderr
            assert done.stdout.count("No such file") == 2
            assert "error" not in done.stdout.lower(), done.stdout
            *_, slept, answer, last = done.stdout.splitlines()
            assert ("slept" in slept, "the answer is 42" in answer, last) == (True, True, "finished")
