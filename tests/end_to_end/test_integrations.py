"""Each framework's own test suite passes against vmpool's adapter for it, in a pytest of its own."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.assets import INTEGRATIONS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("name", "passes"), [("inspect_checks.py", 55), ("deepagents_checks.py", 80)])
def test_a_frameworks_own_checks_pass(make_daemon, add_small_template, tmp_path, name, passes):
    # So that one of a task's two samples has to wait for room.
    daemon = make_daemon(limits={"max_sandboxes": 1})
    add_small_template(daemon.home)
    settings = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "LANGSMITH_TRACING": "false", "HOME": str(tmp_path)}
    env = daemon.start().env | settings | {"PYTHONPATH": str(INTEGRATIONS.require())}
    options = ["-q", "--noconftest", "-c/dev/null", "-pno:cacheprovider", "-ppytest_asyncio.plugin"]
    checks = [
        Path(__file__).with_name("frameworks") / name,
        "--asyncio-mode=auto",
        f"--basetemp={tmp_path}/t",
    ]
    # Without a network, since the daemon's socket is all that they need.
    argv = ["unshare", "--net", sys.executable, "-m", "pytest", *options, *checks]
    done = subprocess.run(argv, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[-1].startswith(f"{passes} passed")
