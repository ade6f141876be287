"""No call widens what a sandbox or a token reaches, or drops evidence, unless it says so."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from starlette.requests import HTTPConnection

from tests.support.fake_host import ADMIN, OWNER, FakeHost, fake_config
from vmpool import BadRequest, HostError, NotAllowed
from vmpool.agent.call_id import CallId
from vmpool.fronts.gate import is_local
from vmpool.service.api.context import Context
from vmpool.service.caller import Caller


async def rules_of(host, box):
    shown = await host.call("get", sandbox=box)
    return shown["allow"], shown["deny"]


async def test_a_list_of_rules_that_is_not_given_is_kept_until_a_reset(host):
    box = await host.create(allow=[])
    await host.call("network.set", sandbox=box, deny=["a.test"])
    assert await rules_of(host, box) == ([], ["a.test"])
    await host.call("network.set", sandbox=box, allow=["example.com:443"])
    assert await rules_of(host, box) == (["example.com:443"], ["a.test"])
    with pytest.raises(BadRequest, match="or `reset`"):
        await host.call("network.set", sandbox=box)
    await host.call("network.set", sandbox=box, reset=True)
    assert await rules_of(host, box) == (["example.com"], [])


async def test_only_an_admins_reset_lifts_a_cut(host):
    box = await host.create()
    await host.service.manager.cut_network(host.sandboxes.by_id[box], "of a rule")
    await host.call("network.set", ADMIN, sandbox=box, deny=["a.test"])
    assert await rules_of(host, box) == ([], ["a.test"])
    with pytest.raises(NotAllowed, match="was cut"):
        await host.call("network.set", sandbox=box, reset=True)
    await host.call("network.set", ADMIN, sandbox=box, reset=True)
    assert await rules_of(host, box) == (["example.com"], [])


async def test_a_release_keeps_the_evidence_where_only_an_admin_reaches_it(host):
    box = await host.create_used()
    await host.call("quarantine", ADMIN, sandboxes=[box])
    await host.call("resume", ADMIN, sandbox=box)
    await host.value_of(box, "kept=wiped")
    await host.call("kill", sandbox=box)
    assert await host.call("snapshot.list") == []
    (evidence,) = await host.call("snapshot.list", ADMIN)
    copy = await host.call("create", ADMIN, snapshot=f"{evidence['tenant']}/{evidence['name']}")
    assert (await host.call("run_code", ADMIN, sandbox=copy["id"], code="kept"))["value"] == "yes"
    assert copy["allow"] == []


@pytest.mark.parametrize("discards", [False, True])
async def test_no_stop_ends_frozen_evidence(host, discards):
    box = await host.create_used()
    host.world.saves.error = HostError("The disk failed.")
    await host.call("quarantine", ADMIN, sandboxes=[box])
    await host.stop(discards=discards)
    host.world.saves.error = None
    await host.start()
    await host.call("resume", ADMIN, sandbox=box)
    assert await host.value_of(box, "kept") == "yes"


def with_secret_pools(tmp_path, *names):
    (tmp_path / "key").write_text("hunter2-hunter2")
    pools = {"default": {}} | {name: {"allow": ["api.test"], "secrets": ["KEY"]} for name in names}
    return fake_config(pools, secrets={"KEY": {"value_file": str(tmp_path / "key"), "hosts": ["api.test"]}})


async def pools_of(host, token):
    caller, reached = await host.service.identify(token), set()
    for name in host.config.pools:
        try:
            await host.call("create", caller, pool=name)
            reached.add(name)
        except NotAllowed:
            pass
    assert (await host.call("status", caller))["pools"].keys() == reached
    return reached


async def test_a_pool_with_secrets_is_granted_by_name_and_an_old_token_keeps_what_it_reached(tmp_path):
    host = FakeHost(with_secret_pools(tmp_path, "before"))
    with closing(sqlite3.connect(host.home / "state.db")) as older, older:
        older.executescript((Path(__file__).parent / "stored/state-1.sql").read_text())
        older.executescript("UPDATE tokens SET pools = NULL; DELETE FROM leases")
    await host.start()
    try:
        old, new = "vmp_" + "0" * 48, await host.call("token.create", ADMIN, name="new")
        named = await host.call("token.create", ADMIN, name="named", pools=["before"])
        minted = await host.call("token.mint", await host.service.identify(new), labels={"user": "1"})
        host.config = with_secret_pools(tmp_path, "before", "after")
        await host.restart()
        reached = [await pools_of(host, token) for token in (old, new, named, minted)]
        assert reached == [{"default", "before"}, {"default"}, {"before"}, {"default"}]
        with pytest.raises(NotAllowed):
            await host.call(
                "token.mint", await host.service.identify(new), labels={"a": "1"}, pools=["after"]
            )
        with pytest.raises(NotAllowed):
            await host.call("create", Caller("oauth:someone", token="a.jwt"), pool="before")
    finally:
        await host.close()


@pytest.mark.parametrize("sudo", [None, False, True])
@pytest.mark.parametrize("scope", ["sandbox", "labels"])
async def test_an_end_user_becomes_root_only_where_sudo_is_allowed(start_host, sudo, scope):
    host = await start_host({"default": {"sudo": sudo}})
    box = await host.create(labels={"user": "1"})
    end_user = Caller("shop", **{scope: box if scope == "sandbox" else {"user": "1"}})
    as_root = {"sandbox": box, "path": b"/etc/passwd", "user": "root"}
    await host.call("file.remove", **as_root)
    if sudo:
        await host.call("file.remove", end_user, **as_root)
    else:
        with pytest.raises(NotAllowed, match="without sudo"):
            await host.call("file.remove", end_user, **as_root)


async def test_a_caller_on_another_host_gets_no_url_on_this_ones_loopback(host):
    box, from_afar = await host.create(), Context(OWNER, print, CallId.new(), "websocket", is_local=False)
    with pytest.raises(HostError, match=r"must set ports\.url"):
        await host.api.call(from_afar, "url", {"sandbox": box, "port": 8000})


@pytest.mark.parametrize(
    ("peer", "named", "expected"),
    [
        ("127.0.0.1", "localhost:7420", True),
        ("::1", "[::1]:7420", True),
        ("127.0.0.1", "sandboxes.test", False),
        ("192.0.2.1", "localhost", False),
    ],
)
def test_a_request_through_a_proxy_on_this_host_is_not_local(peer, named, expected):
    scope = {"type": "http", "client": (peer, 1), "headers": [(b"host", named.encode())]}
    assert is_local(HTTPConnection(scope)) == expected
