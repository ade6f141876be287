"""The client on Windows and macOS, as far as Linux can show it: against a real daemon, over TLS."""

import json
import os
import subprocess
import sys
import tomllib

import pytest
from mcp import Client, StdioServerParameters
from packaging.requirements import Requirement

from tests.end_to_end.test_remote import issue, with_tls
from tests.support import other_system
from tests.support.assets import CHECKOUT
from tests.support.mcp import ask

pytestmark = pytest.mark.parametrize("platform", ["win32", "darwin"])

PROGRAM = """
import asyncio
from pathlib import Path
from vmpool import AsyncClient, Client

with Client() as client, client.create() as box:
    box.write_file(Path("in/data"), "6")
    print(box.run_code("int(open('in/data').read()) * 7").value)

async def main():
    async with AsyncClient() as client:
        print((await client.run_code("6 * 7")).value)

asyncio.run(main())
"""


def command(platform, *arguments):
    return [sys.executable, "-P", other_system.__file__, platform, *map(str, arguments)]


def run(platform, env, *arguments):
    return subprocess.run(
        command(platform, *arguments), env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )


@pytest.fixture
def remote(make_daemon, tmp_path):
    """The whole environment of a client on another machine."""
    authority = issue(tmp_path)
    daemon = make_daemon(server=with_tls(tmp_path)).start()
    return {"VMPOOL_URL": daemon.http(), "VMPOOL_TOKEN": daemon.token("--admin"), "VMPOOL_CA_FILE": authority}


def test_only_what_the_client_imports_is_installed(platform):
    dependencies = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]

    def installed_on(name):
        return {
            each.name
            for each in map(Requirement, dependencies)
            if not each.marker or each.marker.evaluate({"sys_platform": name})
        }

    assert installed_on(platform) == {
        "click",
        "idna",
        "mcp",
        "msgpack",
        "pathspec",
        "pydantic",
        "webencodings",
        "websockets",
    }
    assert len(installed_on("linux")) == len(dependencies)


def test_both_clients_and_the_command_line_work(platform, remote, tmp_path):
    def vmpool(*arguments):
        done = run(platform, remote, "vmpool", *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    (tmp_path / "program.py").write_text(PROGRAM)
    done = run(platform, remote, tmp_path / "program.py")
    assert done.stdout == "42\n42\n", done.stderr
    assert vmpool("run", "-c", "6 * 7") == "42\n"
    (script := tmp_path / "work/script.py").parent.mkdir()
    script.write_bytes(b"print('ran')\r\n")
    assert vmpool("run", script) == "ran\n"
    box = vmpool("create").strip()
    vmpool("cp", script.parent, f"{box}:")
    assert vmpool("exec", box, "ls work") == "script.py\n"
    vmpool("cp", f"{box}:work/script.py", tmp_path)
    assert (tmp_path / "script.py").read_bytes() == script.read_bytes()
    done = run(platform, remote, "vmpool", "cp", f"{box}:work", tmp_path / "back")
    if platform == "win32":
        assert "A directory cannot be copied out on Windows. Pack it" in done.stderr
    else:
        assert os.listdir(tmp_path / "back") == ["script.py"]
    assert box in vmpool("ls")
    assert box in vmpool("top", "--once")
    assert "default" in vmpool("status")
    assert json.loads(vmpool("snapshot", "list", "--json")) == []
    assert vmpool("token", "create", "another").startswith("vmp_")
    vmpool("kill", box)


async def test_mcp_works_over_stdio(platform, remote):
    program, *arguments = command(platform, "vmpool", "mcp")
    async with Client(StdioServerParameters(command=program, args=arguments, env=remote)) as client:
        assert await ask(client, "run_code", code="6 * 7") == ["42"]


def test_what_needs_linux_says_so_in_one_line(platform, tmp_path):
    expected = dict.fromkeys(
        ["setup", "doctor", "serve", "service install", "template list", "audit tail", "drill", "bench"],
        "works only on Linux. Run it on the daemon's host.",
    )
    expected |= dict.fromkeys(["run -c 1", "mcp", "ls", "token list"], "Set VMPOOL_URL")
    if platform == "win32":
        expected["shell"] = "use `vmpool exec`"
    for words, remedy in expected.items():
        done = run(platform, {"HOME": str(tmp_path)}, "vmpool", *words.split())
        (line,) = done.stderr.splitlines()
        assert (done.returncode != 0, remedy in line) == (True, True), line
    assert list(tmp_path.iterdir()) == []
