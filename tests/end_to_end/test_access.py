"""Who may reach the daemon, over HTTP and over its socket, and what they then see."""

import grp
import os
import pwd
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx2
import pytest

from tests.support.guest import value_of
from tests.support.mcp import ask, http_url, over_http, refusal
from vmpool import NotAllowed, SandboxGone

HELLO = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "initialize",
    "params": {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "test", "version": "0"},
    },
}


def status_of(daemon, token, **headers):
    headers |= {"Accept": "application/json, text/event-stream"} | (
        {"Authorization": f"Bearer {token}"} if token else {}
    )
    return httpx2.post(http_url(daemon), json=HELLO, headers=headers, trust_env=False).status_code


def test_http_needs_a_valid_token_and_its_own_host_and_origin(daemon):
    token = daemon.cli("token", "create", "brief").stdout.removesuffix("\n")
    assert token.startswith("vmp_")
    assert token not in daemon.cli("token", "list", "--json").stdout + daemon.log()
    assert status_of(daemon, token) == 200
    assert status_of(daemon, None) == status_of(daemon, token + "0") == 401
    assert status_of(daemon, token, Host="attacker.test") == 421
    assert status_of(daemon, token, Origin="http://attacker.test") == 403
    assert status_of(daemon, token, Origin="http://localhost:1") == 403
    assert daemon.cli("token", "revoke", "brief").returncode == 0
    assert status_of(daemon, token) == 401
    assert httpx2.get(http_url(daemon).replace("/mcp", "/healthz"), trust_env=False).text == "ok\n"


async def test_a_token_reaches_only_its_tenant_and_its_pools(daemon, make_token):
    owner, colleague = make_token("--tenant", "shop"), make_token("--tenant", "shop", "--allow-list")
    with daemon.client(owner) as client, client.create() as box:
        job = box.start("sleep 600")
        async with over_http(daemon, make_token("--pool", "sudo")) as stranger:
            for tool, arguments in [
                ("run_code", {"code": "1"}),
                ("read_file", {"path": "a"}),
                ("kill_sandbox", {}),
            ]:
                assert "There is no sandbox" in await refusal(stranger, tool, sandbox_id=box.id, **arguments)
            assert "There is no sandbox" in await refusal(
                stranger, "job", job_id=f"{box.id}.{job.id}", action="stop"
            )
            assert "may not use the pool `default`" in await refusal(
                stranger, "create_sandbox", pool="default"
            )
            assert (await ask(stranger, "run_command", command="sudo id -un"))[0] == "root\n"
            assert "list_sandboxes" not in [tool.name for tool in (await stranger.list_tools()).tools]
            assert "may not list" in await refusal(stranger, "list_sandboxes")
        async with over_http(daemon, colleague) as mcp:
            assert box.id in (await ask(mcp, "list_sandboxes"))[0]
        with daemon.client(make_token("--allow-list")) as other:
            assert (other.list(), other.status()["sandboxes"]) == ([], 0)
            with pytest.raises(SandboxGone):
                other.get(box.id)
        assert "Only root or an admin" in daemon.cli("stop", env=daemon.env | {"VMPOOL_TOKEN": owner}).stderr
    with daemon.client("vmp_0") as client, pytest.raises(NotAllowed, match="unknown or revoked"):
        client.status()


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_fresh_sandbox_is_gone_and_on_record_when_its_reply_comes_over_http(daemon, make_token, mode):
    async with over_http(daemon, make_token("--tenant", f"brief-{mode}", "--allow-list"), mode) as mcp:
        nothing = await ask(mcp, "list_sandboxes")
        for count in range(1, 4):
            assert (await ask(mcp, "run_code", code="6 * 7"))[0] == "42"
            assert await ask(mcp, "list_sandboxes") == nothing
            assert len(daemon.audit("end", tenant=f"brief-{mode}")) == count


def test_the_socket_is_closed_to_other_users_except_its_group(make_daemon):
    nobody = pwd.getpwnam("nobody")
    # Python may lie where this user cannot read, so the child gives up root only once it has imported.
    script = (
        "import os, sys, vmpool\n"
        f"os.setgroups([]); os.setgid(int(sys.argv[2])); os.setuid({nobody.pw_uid})\n"
        "try: client = vmpool.Client(sys.argv[1]); "
        "print(client.run_code('6 * 7').value, len(client.list()))\n"
        "except vmpool.NotAllowed as error: print(error)"
    )

    def as_nobody(daemon, gid):
        return subprocess.check_output([sys.executable, "-c", script, daemon.url, str(gid)], text=True)

    directory = Path(tempfile.mkdtemp())
    try:
        directory.chmod(0o755)
        closed = make_daemon(server={"socket": str(directory / "closed")}).start()
        assert "server.socket_group" in as_nobody(closed, nobody.pw_gid)
        group = grp.getgrgid(nobody.pw_gid).gr_name
        shared = make_daemon(server={"socket": str(directory / "shared"), "socket_group": group}).start()
        with shared.client() as client, client.create():
            assert as_nobody(shared, nobody.pw_gid) == "42 0\n"
        assert "server.socket_group" in as_nobody(shared, nobody.pw_gid - 1)
        assert shared.cli("status").returncode == 0
    finally:
        shutil.rmtree(directory)


@pytest.mark.parametrize(
    "garbage", [b"GET / HTTP/1.1\r\n\r\n", b"\0\0\0\1\xc1", b"\0\0\0\1\x90", b"\0\0\0\0"]
)
def test_garbage_on_the_socket_gets_an_error_and_harms_nobody(daemon, box, garbage):
    with socket.socket(socket.AF_UNIX) as stream:
        stream.connect(os.fspath(daemon.socket))
        stream.sendall(garbage)
        assert b"malformed" in stream.recv(1000)
    assert value_of(box, "1") == "1"
