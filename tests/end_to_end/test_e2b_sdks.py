"""The SDKs that cannot share a process with the current Python one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.assets import CHECKOUT, E2B_FOR_NODE, OLD_E2B
from tests.support.e2b import environment_of


def test_the_javascript_sdks_work(daemon):
    env = environment_of(daemon, daemon.token("--allow-list"))
    env["NODE_PATH"] = str(E2B_FOR_NODE.require() / "node_modules")
    tour = Path(__file__).with_name("e2b_tour.cjs")
    done = subprocess.run(["node", tour], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["commands", "files", "cells", "lives"]), done.stderr


@pytest.mark.timeout(600)
def test_the_older_python_sdks_pass_the_same_tests(tmp_path):
    env = os.environ | {"PYTHONPATH": str(OLD_E2B.require())}
    check = "from tests.support.e2b import IS_OLD; import e2b; print(IS_OLD, e2b.__file__)"
    found = subprocess.check_output([sys.executable, "-c", check], cwd=CHECKOUT, env=env, text=True)
    assert found.startswith(f"True {OLD_E2B.require()}")
    tests = ["tests/contract/e2b", "-m", "not current_sdk", f"--basetemp={tmp_path}/t", "--tb=short"]
    argv = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests]
    done = subprocess.run(argv, cwd=CHECKOUT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
