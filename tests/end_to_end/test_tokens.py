"""Tokens that expire, are revoked, or are minted for a platform's end users."""

import asyncio
import json
import time

import httpx2
import pytest

from tests.end_to_end.test_access import HELLO
from tests.support.daemon import wait_until
from tests.support.guest import running, value_of
from tests.support.mcp import over_http, refusal
from vmpool import BadRequest, NotAllowed, SandboxGone

ENDLESS = "echo begun; sleep 600"


@pytest.fixture
def platform(daemon):
    token = daemon.cli("token", "create", "platform", "--allow-list", "--pool", "default").stdout.strip()
    with daemon.remote(token) as client:
        yield client
    daemon.cli("token", "revoke", "platform")
    assert daemon.cli("kill", "--tenant", "platform").returncode == 0


def test_a_token_for_one_sandbox_uses_it_and_cannot_undo_its_limits(daemon, platform):
    box, other = platform.create(), platform.create()
    with daemon.remote(platform.create_token(sandbox=box.id)) as user:
        (mine,) = user.list()
        assert (mine.id, value_of(mine, "6 * 7")) == (box.id, "42")
        for attempt in (
            user.create,
            lambda: user.run_code("1"),
            mine.fork,
            mine.set_network,
            lambda: mine.extend(600),
            lambda: mine.snapshot("mine"),
            lambda: user.create_token(sandbox=box.id),
        ):
            with pytest.raises(NotAllowed):
                attempt()
        with pytest.raises(SandboxGone, match="There is no sandbox"):
            user.get(other.id)
        mine.kill()
        with pytest.raises(SandboxGone, match="killed"):
            mine.run_code("1")


def test_a_token_for_a_label_puts_it_on_all_that_it_makes(daemon, platform):
    given, theirs = platform.create(labels={"user": "é", "more": "1"}), platform.create(labels={"user": "b"})
    with daemon.remote(platform.create_token(labels={"user": "é"})) as user:
        made = user.create(labels={"own": "1"})
        (child,) = made.fork()
        assert made.labels == child.labels == {"user": "é", "own": "1"}
        assert {box.id for box in user.list()} == {given.id, made.id, child.id}
        with pytest.raises(NotAllowed, match="sets the label"):
            user.create(labels={"user": "b"})
        with pytest.raises(NotAllowed, match="may not use the pool"):
            user.create("sudo")
    assert {box.id for box in platform.list(labels={"user": "é", "own": "1"})} == {made.id, child.id}
    listed = daemon.cli("ls", "--json", "--tenant", "platform", "--label", "user=b").stdout
    assert [box["id"] for box in json.loads(listed)] == [theirs.id]
    assert set(daemon.cli("kill", "--label", "user=é").stdout.split()) == {given.id, made.id, child.id}
    assert [box.id for box in platform.list()] == [theirs.id]
    assert daemon.cli("kill").returncode == daemon.cli("kill", theirs.id, "--tenant", "x").returncode == 2


def test_a_minted_token_has_no_more_than_its_maker(daemon, platform):
    for options, error in (
        ({}, BadRequest),
        ({"labels": {}}, BadRequest),
        ({"labels": {"a": "b"}, "ttl_s": 1e6}, BadRequest),
        ({"labels": {"a": "b"}, "pools": ["sudo"]}, NotAllowed),
    ):
        with pytest.raises(error):
            platform.create_token(**options)
    with daemon.client(daemon.token("--ttl", "60", "--admin", "--tenant", "brief")) as brief:
        brief.create_token(labels={"a": "b"}, ttl_s=3600)
    listed = json.loads(daemon.cli("token", "list", "--json").stdout)
    minted, maker = (entry for entry in listed if entry["tenant"] == "brief")
    assert (minted["expires_at"], minted["admin"]) == (maker["expires_at"], False)


@pytest.mark.parametrize("end", ["expiry", "revocation", "the maker's revocation"])
def test_a_token_that_lapses_ends_its_stream_and_the_work(daemon, platform, end):
    own = platform.create()
    token = platform.create_token(sandbox=own.id, ttl_s=2 if end == "expiry" else 600)
    lapse = {
        "expiry": lambda *_: None,
        "revocation": lambda *_: platform.revoke_token(token),
        "the maker's revocation": lambda *_: daemon.cli("token", "revoke", "platform"),
    }[end]
    with daemon.remote(token) as user:
        with pytest.raises(NotAllowed, match="during the call"):
            user.get(own.id).run_command(ENDLESS, timeout_s=600, on_output=lapse)
        with pytest.raises(NotAllowed, match="has expired" if end == "expiry" else "revoked"):
            user.status()
    with daemon.client() as root:
        wait_until(lambda: not running(root.get(own.id), "sleep"))


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_revoking_ends_a_running_tool(daemon, platform, mode):
    box = platform.create()
    token = platform.create_token(sandbox=box.id)
    async with over_http(daemon, token, mode) as mcp:
        await mcp.list_tools()
        call = asyncio.create_task(refusal(mcp, "run_command", command=ENDLESS, sandbox_id=box.id))
        await asyncio.to_thread(wait_until, lambda: running(box, "sleep"))
        platform.revoke_token(token)
        assert "revoked during the call" in await call


def test_expiry_ends_the_standing_stream_of_a_session(daemon):
    token, made_at = daemon.token("--ttl", "2"), time.monotonic()
    headers = {"Authorization": f"Bearer {token}", "Accept": "application/json, text/event-stream"}
    with httpx2.Client(headers=headers, trust_env=False, timeout=60) as http:
        session = {"Mcp-Session-Id": http.post(daemon.http("/mcp"), json=HELLO).headers["mcp-session-id"]}
        assert http.get(daemon.http("/mcp"), headers=session).status_code == 200
        assert time.monotonic() - made_at > 1
        assert http.get(daemon.http("/mcp"), headers=session).status_code == 401
