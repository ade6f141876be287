"""The client and the command line over TLS and WebSocket."""

import asyncio
import os
import ssl
import time

import httpx2
import pytest
import trustme
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.support.daemon import free_port, wait_until
from tests.support.guest import running, value_of
from vmpool import AsyncClient, BadRequest, Client, DaemonUnavailable, FileError, NotAllowed


def issue(directory):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(directory / "cert.pem")
    issued.private_key_pem.write_to_path(directory / "key.pem")
    authority.cert_pem.write_to_path(path := directory / f"authority-{time.time_ns()}.pem")
    return str(path)


def with_tls(directory):
    files = {"tls_cert": str(directory / "cert.pem"), "tls_key": str(directory / "key.pem")}
    return {"listen": f"127.0.0.1:{free_port()}", **files}


@pytest.fixture
def secure(make_daemon, tmp_path, monkeypatch):
    monkeypatch.setenv("VMPOOL_CA_FILE", issue(tmp_path))
    return make_daemon(server=with_tls(tmp_path)).start("--verbose")


def test_the_client_works_over_tls_and_picks_a_call_up_after_a_restart(secure):
    def restart(_, text):
        if "begun" in text:
            secure.leave()
            secure.start()
            box.write_file("go", "")

    token, content = secure.token(), os.urandom(20 << 20)
    with secure.remote(token) as client, client.create() as box:
        box.write_file("large", content)
        assert box.read_file("large") == content
        assert box.run_command("wc -c", stdin=content).stdout == f"{len(content)}\n"
        with pytest.raises(FileError):
            box.write_file("/proc/large", content)
        script = "echo begun | tee -a log; until [ -e go ]; do sleep 0.02; done; cat log"
        assert box.run_command(script, on_output=restart).stdout == "begun\nbegun\n"
    assert token[4:] not in secure.log()


def test_the_command_line_works_remotely(secure, tmp_path):
    elsewhere = {"VMPOOL_HOME": str(tmp_path / "none"), "VMPOOL_CA_FILE": os.environ["VMPOOL_CA_FILE"]}
    env = elsewhere | {"VMPOOL_URL": secure.http(), "VMPOOL_TOKEN": secure.token("--admin") + "\r\n"}

    def cli(*arguments, **options):
        done = secure.cli(*arguments, env=env, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    (tmp_path / "script.py").write_text("print(input()[::-1])")
    assert cli("run", "-i", tmp_path / "script.py", input="abc") == "cba\n"
    box = cli("create").strip()
    cli("cp", tmp_path / "script.py", f"{box}:copy.py")
    assert cli("exec", box, "ls") == "copy.py\n"
    assert box in cli("ls")
    assert box in cli("top")
    assert "https://127.0.0.1" in cli("status")
    assert cli("token", "create", "remote").startswith("vmp_")
    assert "remote" in secure.cli("token", "list").stdout
    cli("reload")
    cli("stop")
    assert secure.process.wait() == 0
    assert not (tmp_path / "none").exists()


def test_a_reload_replaces_the_certificate_and_keeps_open_connections(secure, tmp_path, monkeypatch):
    token = secure.token()
    with secure.remote(token, reconnect_s=0) as before:
        trusted = issue(tmp_path)
        assert secure.cli("reload").returncode == 0
        assert value_of(before, "1") == "1"
    with pytest.raises(NotAllowed, match=r"not trusted.*VMPOOL_CA_FILE"):
        secure.remote(token)
    monkeypatch.setenv("VMPOOL_CA_FILE", trusted)
    trustme.CA().private_key_pem.write_to_path(tmp_path / "key.pem")
    assert "do not belong together" in secure.cli("reload").stderr
    secure.remote(token).close()
    context = ssl.create_default_context(cafile=trusted)
    assert httpx2.get(secure.http("/healthz"), verify=context, trust_env=False).text == "ok\n"
    with pytest.raises(DaemonUnavailable, match="No daemon answers"):
        Client(secure.http().replace("https", "http"), token)


def test_a_listener_beyond_loopback_needs_tls_or_a_proxy(make_daemon, tmp_path):
    assert "behind_proxy = true" in make_daemon(server={"listen": "0.0.0.0:1"}).cli("serve").stderr
    assert "Cannot read server.tls_cert" in make_daemon(server=with_tls(tmp_path)).cli("serve").stderr


@pytest.mark.parametrize("url", ["ftp://host", "host:7420", "https://", "http://a:b@host", "http://host:x"])
def test_a_bad_url_is_named(url):
    with pytest.raises(BadRequest, match="Cannot use the URL"):
        Client(url, "token")


async def test_a_remote_call_that_is_cancelled_stops_its_work(daemon, make_token):
    async with AsyncClient(daemon.http(), make_token()) as client, await client.create() as box:
        begun = asyncio.Event()
        call = asyncio.create_task(box.run_command("echo; sleep 600", on_output=lambda *_: begun.set()))
        await begun.wait()
        await box.write_file("large", bytes(8 << 20))
        assert len(await box.read_file("large")) == 8 << 20
        call.cancel()
        with daemon.client() as root:
            await asyncio.to_thread(wait_until, lambda: not running(root.get(box.id), "sleep"))


def test_a_slow_remote_reader_does_not_grow_the_daemon(make_daemon):
    own = make_daemon(server={"listen": "127.0.0.1:0"}).start()
    with own.remote(own.token()) as client, client.create() as box:
        before, pauses = own.peak_memory_mib(), [2]
        box.run_command(
            "head -c 300M /dev/zero",
            max_output_bytes=0,
            on_output=lambda *_: time.sleep(pauses.pop() if pauses else 0),
        )
        assert own.peak_memory_mib() - before < 40


def test_a_websocket_is_closed_to_foreign_pages_and_survives_garbage(daemon, make_token):
    url, headers = daemon.http("/rpc").replace("http", "ws"), {"Authorization": f"Bearer {make_token()}"}
    with pytest.raises(InvalidStatus, match="403"):
        connect(url, additional_headers=headers, origin="http://attacker.test", proxy=None)
    with connect(url, additional_headers=headers, proxy=None) as websocket:
        websocket.send(b"\0\0\0\1\xc1")
        assert b"malformed" in websocket.recv()
    for message in ("text", bytes(2 << 20)):
        with (
            connect(url, additional_headers=headers, proxy=None) as websocket,
            pytest.raises(ConnectionClosed),
        ):
            websocket.send(message)
            websocket.recv()
