"""E2B's network options, which narrow a pool's policy."""

import subprocess
import sys

import pytest

from tests.support.e2b import environment_of
from tests.support.world import SERVER

pytestmark = pytest.mark.slow

PROGRAM = """
import sys
from e2b import ALL_TRAFFIC, CommandExitException, Sandbox

def reached(box):
    found = []
    for host in ("allowed.test", "other.test"):
        try:
            box.commands.run(f"curl -sf http://{host}/", timeout=0)
            found.append(host[0])
        except CommandExitException as error:
            assert "The network policy stopped" in error.error, error
    print("".join(found) or "-", box.get_info().network.get("deny_out"))

with Sandbox.create("closed", allow_internet_access=True) as box:
    reached(box)
with Sandbox.create("public", allow_internet_access=False) as box:
    reached(box)
with Sandbox.create("public", network={"allow_out": ["allowed.test"], "deny_out": [ALL_TRAFFIC]}) as box:
    reached(box)
    server = sys.argv[1]
    for rules in ({}, {"deny_out": [server]}, {"deny_out": [f"{server}/31"], "allow_out": [server]}):
        box.update_network(rules)
        reached(box)
"""


def test_rules_narrow_the_pool_and_an_allowance_beats_a_denial(online):
    env = environment_of(online, online.token())
    with online.inside():
        done = subprocess.run(
            [sys.executable, "-c", PROGRAM, SERVER], env=env, capture_output=True, text=True
        )
    assert done.stdout.splitlines() == [
        "- None",
        "- ['0.0.0.0/0']",
        "a ['0.0.0.0/0']",
        "ao None",
        f"- ['{SERVER}']",
        "ao ['203.0.113.11']",
    ], done.stderr
