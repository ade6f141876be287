"""What a daemon writes to its audit log, and what it does when it cannot."""

import hashlib
import json
import subprocess

import httpx2
import pytest

from tests.support.daemon import VMPOOL, settings_for, wait_until
from tests.support.guest import value_of
from tests.support.mcp import ask, over_http
from vmpool import HostError, NotAllowed, SandboxGone

PRIVATE = "do-not-record-this"


def text_of(daemon):
    return "".join(file.read_text() for file in daemon.home.glob("audit/*.jsonl"))


async def test_every_front_is_recorded_with_who_and_how_it_ended_and_with_no_secret(make_daemon, runtime):
    server = {"listen": "127.0.0.1:0"}
    daemon = make_daemon(server=server).start()
    token, code = daemon.cli("token", "create", "shop").stdout.strip(), f"print({PRIVATE!r}); 1 / 0"
    with daemon.remote(token) as client, daemon.client(daemon.token()) as stranger:
        box = client.create(env={"KEY": PRIVATE})
        box.run_code(code)
        box.run_command(f"/bin/echo {PRIVATE}; exit 3", env={"MORE": PRIVATE}, stdin=PRIVATE)
        box.write_file("a\x1b[2J\n", PRIVATE)
        minted, url = client.create_token(sandbox=box.id), box.url(8000)
        client.revoke_token(minted)
        with pytest.raises(SandboxGone):
            stranger.get(box.id)
        with pytest.raises(NotAllowed):
            daemon.remote(token + "0")
        async with over_http(daemon, token) as mcp:
            await ask(mcp, "run_code", code="1", sandbox_id=box.id)
        daemon.cli("kill", box.id)
    records = [json.loads(line) for line in daemon.cli("audit", "show", "--json", box.id).stdout.splitlines()]
    calls = [(one["method"], one["front"], one.get("token")) for one in records if one["type"] == "call"]
    assert calls == [
        *((method, "websocket", "shop") for method in ("create", "run_code", "run_command", "file.write")),
        *((method, "websocket", "shop") for method in ("token.mint", "url")),
        ("run_code", "mcp-http", "shop"),
        ("kill", "socket", None),
    ]
    outcomes = [(one["outcome"], one.get("exit_code")) for one in records if one["type"] == "result"]
    assert outcomes[1:3] + outcomes[6:7] == [("exception", None), ("ok", 3), ("SandboxGone", None)]
    assert daemon.audit("call", code_sha256=hashlib.sha256(code.encode()).hexdigest())
    assert daemon.audit("call", env_names=["KEY"]) and daemon.audit("bad_token")
    timeline = daemon.cli("audit", "show", box.id).stdout
    assert "\x1b" not in timeline
    assert len(timeline.splitlines()) == len(records)
    assert "program    /bin/echo" in timeline and "end        killed" in timeline
    for secret in (PRIVATE, token[4:], minted[4:], url.rpartition("/")[2]):
        assert secret not in text_of(daemon)
    daemon.reconfigure(settings_for(runtime, server=server, audit={"record_code": True}))
    with daemon.client() as client:
        client.run_code("'recorded'", env={"KEY": PRIVATE})
    assert daemon.audit("call", code="'recorded'")
    assert PRIVATE not in text_of(daemon)


def test_the_log_rotates_expires_survives_a_crash_and_is_checked_against_a_kept_checkpoint(
    make_daemon, tmp_path
):
    kept = tmp_path / "kept"
    audit = {"file_mib": 0.002, "max_mib": 0.008, "checkpoint_every_s": 0.05, "checkpoint_file": str(kept)}
    daemon = make_daemon(audit=audit).start()
    follow = [*VMPOOL, "audit", "tail", "-f", "-n", "0", "--json"]
    with daemon.client() as client, subprocess.Popen(follow, env=daemon.env, stdout=subprocess.PIPE) as tail:
        box = client.create()
        wait_until(lambda: value_of(box, "1") and not (daemon.home / f"audit/{1:015}.jsonl").exists())
        ticking = box.start("while sleep 0.1; do cp /bin/true t$((++n)); ./t$n; done")
        numbers = [json.loads(tail.stdout.readline())["seq"] for _ in range(8)]
        tail.terminate()
        ticking.stop()
        assert numbers == list(range(numbers[0], numbers[0] + 8))
    daemon.crash()
    with max(daemon.home.glob("audit/*.jsonl")).open("ab") as last:
        last.write(b'{"seq":99999,"time":"20')
    daemon.config.write_text(daemon.config.read_text().replace("0.008", "100"))
    daemon.start()
    daemon.stop()
    done = daemon.cli("audit", "verify", "--checkpoint", kept)
    assert (done.returncode, "torn by a crash" in done.stdout, "have expired" in done.stdout) == (
        0,
        True,
        True,
    )
    assert daemon.cli("audit", "checkpoint").stdout == kept.read_text().splitlines(keepends=True)[-1]
    last = max(daemon.home.glob("audit/*.jsonl"))
    last.write_text("".join(last.read_text().splitlines(keepends=True)[:-2]))
    done = daemon.cli("audit", "verify", "--checkpoint", kept)
    assert (done.returncode, "The end was cut" in done.stdout) == (1, True)


def test_files_can_be_read_for_a_while_after_the_disk_has_filled(make_daemon):
    daemon = make_daemon()
    (directory := daemon.home / "audit").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "none", directory], check=True)
    try:
        with daemon.start().client() as client, client.create() as box:
            box.write_file("report", "mine")
            subprocess.run(["dd", "if=/dev/zero", f"of={directory}/filler"], stderr=subprocess.DEVNULL)
            assert {box.read_file("report") for _ in range(300)} == {b"mine"}
        assert daemon.cli("stop").returncode == daemon.cli("audit", "verify").returncode == 0
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)


def test_a_log_that_cannot_be_written_stops_new_work_unless_the_operator_wants_a_warning(
    make_daemon, runtime
):
    server = {"listen": "127.0.0.1:0"}
    daemon = make_daemon(server=server)
    (directory := daemon.home / "audit").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "none", directory], check=True)
    try:
        with daemon.start().client() as client:
            box, doomed = client.create(), client.create()
            box.run_code("runs = 0")
            subprocess.run(["dd", "if=/dev/zero", f"of={directory}/filler"], stderr=subprocess.DEVNULL)
            runs = 0
            with pytest.raises(HostError, match="audit log cannot be written: No space"):
                while True:
                    runs = int(value_of(box, "runs += 1; runs"))
            assert httpx2.get(daemon.http("/readyz"), trust_env=False).status_code == 503
            assert "AUDIT LOG CANNOT BE WRITTEN" in daemon.cli("status").stdout
            doomed.kill()
            daemon.reconfigure(settings_for(runtime, server=server, audit={"on_failure": "warn"}))
            assert value_of(box, "runs") == str(runs)
            wait_until(lambda: "WORK GOES ON UNRECORDED" in daemon.log())
            (directory / "filler").unlink()
            wait_until(lambda: not client.status()["audit_error"])
            assert daemon.audit("end", sandbox=doomed.id)
        assert daemon.cli("stop").returncode == daemon.cli("audit", "verify").returncode == 0
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)
