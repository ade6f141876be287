"""Errors name their true cause and the next step, and what root does by hand is recorded."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.support.daemon import VMPOOL, wait_until
from tests.support.e2b import http_to
from tests.support.mcp import ask, over_stdio
from vmpool import CallInterrupted, HostError
from vmpool.admin import host_checks, install
from vmpool.images.tools import run_confined

LAZY = {"default": {"min_ready": 0, "max_ready": 0}}


def test_a_daemon_whose_socket_was_deleted_is_named_with_a_way_that_keeps_its_sandboxes(make_daemon):
    daemon = make_daemon(LAZY).start()
    box = daemon.cli("create").stdout.strip()
    daemon.socket.unlink()
    assert f"kill -USR2 {daemon.process.pid}" in daemon.cli("run", "-c", "1").stderr
    daemon.leave()
    assert daemon.start().cli("exec", box, "true").returncode == 0


def test_a_low_limit_on_open_files_and_a_damaged_state_are_named(make_daemon):
    daemon = make_daemon(LAZY)
    low = ["prlimit", "--nofile=100", *VMPOOL, "serve"]
    assert (
        "ulimit -n" in subprocess.run(low, env=daemon.env, capture_output=True, text=True, timeout=60).stderr
    )
    (daemon.home / "state.db").write_text("damaged" * 100)
    assert "running sandboxes are lost" in daemon.cli("serve").stderr


def test_an_upload_that_a_pause_cuts_does_not_say_that_it_goes_on(box):
    is_paused, blocks = threading.Event(), iter([bytes(256 << 10)] * 2)
    stream = SimpleNamespace(read=lambda _: next(blocks, None) or (is_paused.wait(20) and b"") or b"")
    stream.seekable = lambda: False
    with ThreadPoolExecutor() as threads:
        upload = threads.submit(box.write_file, "file", stream)
        wait_until(lambda: ".vmpool-" in box.run_command("ls -a").stdout)
        box.pause()
        is_paused.set()
        with pytest.raises(CallInterrupted, match="Write it again"):
            upload.result()


def test_e2bs_pause_without_memory_is_refused_in_plain_words(daemon):
    with http_to(daemon, X_API_Key=daemon.token()) as http:
        answer = http.post("/v2/sandboxes", json={"autoPause": True, "autoPauseMemory": False})
    assert "a pause always saves the memory" in answer.json()["message"]


async def test_tokens_and_ties_are_recorded_with_or_without_a_daemon(make_daemon):
    daemon = make_daemon(LAZY)
    daemon.cli("token", "create", "before")
    daemon.start().cli("token", "create", "after")
    assert [record["name"] for record in daemon.audit("call", method="token.create")] == ["before", "after"]
    async with over_stdio(daemon) as mcp:
        await ask(mcp, "run_code", code="1")
        assert wait_until(lambda: daemon.audit("call", method="tie"))
        (read_file,) = (tool for tool in (await mcp.list_tools()).tools if tool.name == "read_file")
        assert not read_file.annotations.read_only_hint
    assert daemon.cli("audit", "verify").returncode == 0


def test_the_service_is_not_installed_from_files_that_another_user_can_change(tmp_path, monkeypatch):
    assert os.path.dirname(os.path.dirname(install.__file__)) in map(str, host_checks.own_code())
    os.chown(tmp_path, 1234, 1234)
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(install, "_check_nothing_is_in_the_way", pytest.fail)
    with pytest.raises(HostError, match=r"Another user can change .*/opt/vmpool"):
        install.install(None, True, False, False)


def test_what_unpacks_an_image_has_no_network_few_powers_and_none_of_the_hosts_files(tmp_path):
    (work := tmp_path / "work").mkdir()
    (tmp_path / "outside").write_text("")
    probe = f"""
        cd {work}
        ls {tmp_path} /etc/shadow /root /var/lib >seen
        touch /usr/planted && echo wrote >>seen
        mknod zero c 1 5 && head -c 1 zero >>seen
        head -c 2000000 /usr/bin/bash /usr/bin/bash /usr/bin/bash >large
        readlink /proc/self/ns/net >network
        grep CapEff /proc/self/status >powers
    """
    run_confined("sh", "-c", probe, directory=work, most_file_bytes=1 << 20, remedy="")
    assert (work / "seen").read_text().split() == [f"{tmp_path}:", "work"]
    assert (work / "large").stat().st_size == 1 << 20
    assert (work / "network").read_text().strip() != os.readlink("/proc/self/ns/net")
    assert int((work / "powers").read_text().split()[1], 16) == 0x8800001B
