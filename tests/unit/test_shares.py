"""One caller takes only its share: of the audit log, of a sandbox's time, and of what a snapshot reached."""

import asyncio
import time
from dataclasses import replace

import pytest

from tests.support.fake_host import ADMIN, OWNER, fake_config
from vmpool import AtCapacity, BadRequest, CallLost, NotAllowed, VmpoolError
from vmpool.client.call import raw
from vmpool.client.retry import RetryState
from vmpool.rpc import wire
from vmpool.service.auth.keys import Credential
from vmpool.service.caller import Caller


def log_bytes(host):
    host.service.local.audit.flush()
    return sum(file.stat().st_size for file in host.home.glob("audit/*.jsonl"))


async def test_a_record_is_bounded_and_says_what_it_left_out(host):
    end_user = Caller("shop", sandbox=await host.create())
    large = {"allow": ["\x01" * 300] * 1000, "labels": {str(n): "\U0001f600" * 1024 for n in range(64)}}
    with pytest.raises(NotAllowed):
        await host.call("create", end_user, **large)
    with pytest.raises(BadRequest, match="at most 300"):
        await host.call("create", end_user, deny=["a" * 4000] * 1000)
    assert log_bytes(host) < 100_000
    record = host.audit("call")[0]
    assert len(record["allow"]) + record["allow_left_out"] == 1000


async def test_a_tenant_and_an_end_user_each_have_a_share_of_the_log(start_host):
    async def calls_until_refused(caller):
        for count in range(5000):
            try:
                await host.call("extend", caller, sandbox="unknown", seconds=1)
            except AtCapacity as error:
                assert "audit.tenant_mib_per_hour" in str(error)
                return count
            except VmpoolError:
                pass
        return None

    host = await start_host(audit={"tenant_mib_per_hour": 0.5})
    of_end_user = await calls_until_refused(Caller("shop", sandbox="one", name="minted-1"))
    of_tenant = await calls_until_refused(OWNER)
    assert 0 < of_end_user < of_tenant / 4
    assert log_bytes(host) < 0.55 * 2**20
    assert await host.call("create", Caller("other"))


async def test_waiting_callers_are_promised_nothing_and_do_not_fill_the_host(start_host):
    host = await start_host(limits={"max_sandboxes": 4, "max_waiting": 8})
    host.world.restores.is_closed = True
    claims = [host.begin("run_code", code="1") for _ in range(9)]
    await host.at_rest()
    assert (await host.call("status", ADMIN))["host"]["promised_mib"] == 0
    assert [claim.exception().reason for claim in claims if claim.done()] == ["queue_full"]
    host.world.restores.open()
    await asyncio.gather(*claims, return_exceptions=True)


@pytest.mark.parametrize("pauses", [False, True])
@pytest.mark.parametrize("scope", ["sandbox", "labels"])
async def test_an_end_users_pause_and_resume_add_no_time(host, pauses, scope):
    box = await host.create(term_s=30, pauses_at_deadline=pauses, labels={"user": "1"})
    end_user = Caller("shop", **{scope: box if scope == "sandbox" else {"user": "1"}})
    for method in ("pause", "resume"):
        await host.call(method, end_user, sandbox=box)
    assert (await host.call("get", sandbox=box))["expires_at"] <= time.time() + 30


@pytest.fixture
def widened(tmp_path):
    (tmp_path / "key").write_text("hunter2-hunter2")
    secrets = {"KEY": {"value_file": str(tmp_path / "key"), "hosts": ["api.test"]}}
    wide = {"allow": ["a.test", "api.test"], "secrets": ["KEY"]}
    return lambda *names: fake_config(dict.fromkeys(names, wide), secrets=secrets)


def reach_of(host, shown):
    policy = host.service.gateway.policies.for_gateway(host.sandboxes.by_id[shown["id"]].lease)
    return policy["allow"], policy["secrets"]


@pytest.mark.parametrize("pools", [["default"], ["default", "narrow"]])
async def test_a_snapshot_starts_with_no_more_than_it_reached_unless_more_is_named(
    start_host, widened, pools
):
    host = await start_host({"default": {}, "narrow": {"allow": ["a.test"]}})
    await host.call("snapshot", sandbox=await host.create(pool="narrow"), name="base")
    host.config = widened(*pools)
    await host.restart()
    copy = await host.call("create", snapshot="base")
    assert reach_of(host, copy) == (["a.test"], [])
    await host.call("snapshot", sandbox=copy["id"], name="again")
    assert reach_of(host, await host.call("create", snapshot="again")) == (["a.test"], [])
    named = await host.call("create", snapshot="base", pool="default")
    assert reach_of(host, named) == (["a.test", "api.test"], ["KEY"])


async def test_an_older_snapshot_whose_pool_is_gone_starts_with_nothing(start_host, widened):
    host = await start_host({"default": {}, "closed": {}})
    await host.call("snapshot", sandbox=await host.create(pool="closed"), name="base")
    (saved,) = host.service.local.saved
    await host.service.local.saved.replace_lease(saved, replace(saved.manifest.lease, saved_reach=None))
    host.config = widened("default")
    await host.restart()
    assert reach_of(host, await host.call("create", snapshot="base")) == ([], [])


async def test_a_pools_later_secret_reaches_no_sandbox_of_a_token_that_did_not_name_it(start_host, widened):
    host = await start_host()
    caller = await host.service.identify(await host.call("token.create", ADMIN, name="unnamed"))
    theirs, own = await host.call("create", caller), await host.call("create")
    host.config = widened("default")
    await host.restart()
    assert (reach_of(host, theirs)[1], reach_of(host, own)[1]) == ([], ["KEY"])


async def test_wrong_signatures_without_an_id_cost_only_so_much(host):
    await host.call("create", Caller("shop", token="a.jwt", pools=frozenset({"default"})), key=True)
    keys, wrong = host.service.local.keys, Credential("signature", "v1_wrong", "/path:read::")
    (sandbox,) = host.sandboxes
    host.patches.setattr(host.sandboxes, "by_id", dict.fromkeys(range(3000), sandbox))
    with pytest.raises(AtCapacity, match="signatures"):
        for _ in range(100):
            keys.find(None, wrong)
    host.patches.setattr(host.sandboxes, "by_id", {sandbox.id: sandbox})


def test_a_client_takes_no_reply_to_another_call():
    with pytest.raises(CallLost, match="another call"):
        RetryState(raw("status"), None, 0).check([wire.RESULT, "theirs", "0" * 24])
