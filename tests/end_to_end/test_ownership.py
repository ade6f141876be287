"""Every operation on every front, as the wrong tenant, with a token for another sandbox, and with none."""

import json
from dataclasses import asdict

import httpx2
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.guest import value_of
from tests.support.mcp import over_http, over_stdio, refusal, texts
from vmpool import Client, NotAllowed, VmpoolError
from vmpool.client.blocking import Transport
from vmpool.client.call import Call
from vmpool.images.templates import Template
from vmpool.service.api.dispatch import METHODS

NO_SUCH_SANDBOX = "sb" + "a" * 24
VALUES = {
    "code": "secret = 0",
    "command": "rm file",
    "context": "other",
    "path": "file",
    "destination": "moved",
    "target": "file",
    "content": "changed",
    "data": "changed",
    "old": "mine",
    "new": "changed",
    "port": 8000,
    "seconds": 60,
    "signal": 9,
    "columns": 1,
    "rows": 1,
    "job": 1,
    "term_s": 0,
    "argv": ["rm", "file"],
}


@pytest.fixture(scope="module")
def owned(daemon):
    """A running sandbox and a paused one, a snapshot and a minted token, which no test may change."""
    with daemon.client(daemon.token("--tenant", "owner", "--allow-list")) as client:
        box, paused = (client.create(labels={"user": "one"}) for _ in range(2))
        box.run_code("secret = 42")
        box.write_file("file", "mine")
        job, url, minted = box.start("sleep 600"), box.url(8000), client.create_token(sandbox=box.id)
        box.snapshot("owned")
        paused.pause()
        yield box, paused, minted
        assert (value_of(box, "secret"), box.read_file("file"), box.url(8000)) == ("42", b"mine", url)
        assert job.read().running
        assert sorted(found.paused for found in client.list()) == [False, True]
        assert [snapshot.name for snapshot in client.list_snapshots()] == ["owned"]
        with daemon.client(minted) as end_user:
            assert end_user.get(box.id).id == box.id
        client.remove_snapshot("owned")
        for found in client.list():
            found.kill()


@pytest.fixture(scope="module", params=["tenant", "sandbox", "label"])
def stranger(request, daemon):
    options = {
        "tenant": ["--tenant", "stranger"],
        "sandbox": ["--tenant", "owner", "--sandbox", "sb" + "b" * 24],
        "label": ["--tenant", "owner", "--label", "user=two"],
    }
    return daemon.token("--allow-list", *options[request.param])


def outcome_of(transport, method, parameters):
    upload = [b"changed"] if method == "file.write" else None
    try:
        return transport.send(Call(method, parameters, lambda result: result, upload=upload))
    except VmpoolError as error:
        return error


def parameters_for(method, **given):
    fields = METHODS[method].request.model_fields
    return {
        name: (VALUES | given)[name]
        for name, field in fields.items()
        if field.is_required() or name in (*given, "job")
    }


def names_for(method):
    values = {
        "name": "owned",
        "build": NO_SUCH_SANDBOX,
        "sandbox": NO_SUCH_SANDBOX,
        "key": "a",
        "folder": "a",
    }
    values |= {"file": "/a", "containerfile": "", "instructions": [], "template": asdict(Template.bare("/a"))}
    return {name: value for name, value in values.items() if name in METHODS[method].request.model_fields}


def is_about_a_sandbox(method):
    return "sandbox" in METHODS[method].request.model_fields and METHODS[method].who != "admin"


@pytest.mark.parametrize("front", ["socket", "websocket"])
def test_to_a_stranger_every_method_acts_as_if_nothing_existed(daemon, owned, stranger, front):
    box, paused, minted = owned
    transport, tried = Transport(daemon.url if front == "socket" else daemon.http(), stranger), set()

    def attempt(method, **given):
        tried.add(method)
        return outcome_of(transport, method, parameters_for(method, **given))

    for method in filter(is_about_a_sandbox, METHODS):
        missing = attempt(method, sandbox=NO_SUCH_SANDBOX, name="new")
        assert getattr(missing, "reason", None) == "not_found" or isinstance(missing, NotAllowed), method
        for theirs in (box.id, paused.id):
            error = attempt(method, sandbox=theirs, name="new")
            assert repr(error).replace(theirs, NO_SUCH_SANDBOX) == repr(missing)
    for method, key in (("snapshot.get", "name"), ("snapshot.remove", "name"), ("create", "snapshot")):
        for name in ("owned", "owner/owned"):
            error, missing = (attempt(method, **{key: word}) for word in (name, name + "x"))
            assert isinstance(error, VmpoolError)
            assert repr(error) == repr(missing).replace(name + "x", name)
    for method in ("list", "usage", "snapshot.list"):
        assert (found := attempt(method, tenant="owner")) == [] or isinstance(found, NotAllowed)
    state = attempt("status")
    assert (state["sandboxes"], state["paused"], state.get("stored_bytes", 0), "host" in state) == (
        0,
        0,
        0,
        False,
    )
    attempt("token.revoke_minted", token=minted)
    assert attempt("preload") is None
    # Builders of other tenants are tried where there is something to build on.
    for method in (
        name for name in METHODS if name.split(".")[0] in ("template", "volume", "build", "worker")
    ):
        if METHODS[method].who != "admin":
            found = attempt(method) if method.endswith(".list") else attempt(method, **names_for(method))
            assert found == [] or isinstance(found, NotAllowed), method
    assert all(plan.keys() <= {"busy", "refusal"} for plan in attempt("batch.plan", isolation="process"))
    for method in (name for name, entry in METHODS.items() if entry.who == "admin"):
        assert "Only root or an admin" in str(attempt(method, name="any", sandbox=box.id))
    transport.close()
    assert tried == set(METHODS)


@pytest.mark.parametrize("front", ["http", "stdio"])
async def test_to_a_stranger_every_tool_acts_as_if_nothing_existed(daemon, owned, stranger, front):
    box, _, _ = owned
    session = over_http(daemon, stranger) if front == "http" else over_stdio(daemon, token=stranger)
    async with session as mcp:
        others = []
        for tool in (await mcp.list_tools()).tools:
            schema = tool.input_schema
            if not {"sandbox_id", "job_id"} & set(schema["properties"]):
                others.append(tool.name)
                continue
            said = []
            for sandbox in (box.id, NO_SUCH_SANDBOX):
                address = {"job_id": f"{sandbox}.1"} if tool.name == "job" else {"sandbox_id": sandbox}
                arguments = {name: VALUES.get(name) for name in schema.get("required", ())} | address
                said.append((await refusal(mcp, tool.name, **arguments)).replace(sandbox, "ID"))
            assert said[0] == said[1]
            assert "There is no sandbox" in said[0] or "may not" in said[0]
        assert set(others) <= {"create_sandbox", "list_sandboxes"}
        assert texts(await mcp.call_tool("list_sandboxes", {})) == ["(none)"]


@pytest.mark.parametrize("token", [None, "", "vmp_" + "0" * 48, "a.b.c"])
def test_without_a_valid_token_no_route_tool_or_method_answers(daemon, owned, token):
    headers = {} if token is None else {"Authorization": f"Bearer {token}".strip()}
    with httpx2.Client(base_url=daemon.http(), headers=headers, trust_env=False) as http:
        for path in ("/mcp", "/mcp/", "/metrics", "/rpc", "/", "/healthz/../metrics", "/readyz/"):
            for verb in ("GET", "POST", "DELETE"):
                answer = http.request(verb, path)
                assert (answer.status_code, answer.headers["www-authenticate"][:6]) == (401, "Bearer")
        call = {"name": "kill_sandbox", "arguments": {"sandbox_id": owned[0].id}}
        request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}
        assert http.post("/mcp", content=json.dumps(request)).status_code == 401
    with pytest.raises(InvalidStatus, match="401"):
        connect(daemon.http("/rpc").replace("http", "ws"), additional_headers=headers, proxy=None)
    with pytest.raises(NotAllowed):
        Client(daemon.http(), token)
    if token:
        transport = Transport(daemon.url, token)
        for method in METHODS:
            assert "unknown or revoked" in str(outcome_of(transport, method, {"sandbox": owned[0].id}))
        transport.close()


def test_metrics_need_their_own_kind_of_token_which_reaches_nothing_else(daemon):
    watcher = daemon.token("--metrics")
    for token, path, status in (
        (watcher, "/metrics", 200),
        (daemon.token("--admin"), "/metrics", 200),
        (daemon.token("--allow-list"), "/metrics", 403),
        (watcher, "/mcp", 403),
    ):
        answer = httpx2.get(daemon.http(path), headers={"Authorization": f"Bearer {token}"}, trust_env=False)
        assert answer.status_code == status
    transport = Transport(daemon.url, watcher)
    assert all("may only read /metrics" in str(outcome_of(transport, method, {})) for method in METHODS)
    transport.close()
