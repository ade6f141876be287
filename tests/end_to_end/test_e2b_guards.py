"""E2B's routes without its SDKs: strangers, bad input, settings, and the OpenAPI description."""

import gzip
import json
import re

import pytest
from jsonschema import Draft202012Validator
from openapi_spec_validator import validate

from tests.support.daemon import settings_for, wait_until
from tests.support.e2b import http_to
from vmpool import Client, NotAllowed
from vmpool.fronts.e2b import connect, filesystem, processes
from vmpool.fronts.e2b.routes import ROUTES
from vmpool.ids import without_secret

NOBODYS = "sb" + "a" * 24
BUILD_ROUTES = [route for route in ROUTES if route.handler.__module__.endswith(".builds")]
OTHER_ROUTES = [route for route in ROUTES if route not in BUILD_ROUTES]
PROCEDURES = processes.PROCEDURES | filesystem.PROCEDURES
CONTEXT = "/contexts/python-default"
INSIDE = [
    *(("POST", path, 49983) for path in (*PROCEDURES, "/files?path=kept")),
    *(("GET", path, 49983) for path in ("/health", "/files?path=kept")),
    *(("POST", path, 49999) for path in ("/execute", "/contexts", f"{CONTEXT}/restart")),
    *(("GET", path, 49999) for path in ("/health", "/contexts")),
    ("DELETE", CONTEXT, 49999),
]


@pytest.fixture
def api(daemon):
    with http_to(daemon, X_API_Key=daemon.token("--allow-list", "--tenant", "guarded")) as http:
        yield http
        for left in http.get("/v2/sandboxes").json():
            http.delete(f"/sandboxes/{left['sandboxID']}")


def create(api, **fields):
    answer = api.post("/v2/sandboxes", json=fields)
    assert answer.status_code == 201, answer.text
    return answer.json()


def inside(daemon, made, port=49983, **headers):
    usual = {"E2b_Sandbox_Id": made["sandboxID"], "X_Access_Token": made["envdAccessToken"]}
    return http_to(daemon, **usual | {"E2b_Sandbox_Port": str(port)} | headers)


def printed(daemon, made, script):
    with inside(daemon, made, 49999) as http:
        lines = map(
            json.loads, http.post("/execute", json={"code": script, "language": "bash"}).text.splitlines()
        )
        return "".join(line.get("text", "") for line in lines)


def ask(http, route, sandbox, template):
    body = {"timeout": 900} if route.path.endswith("timeout") else {"templateID": template}
    body = {"name": "described"} if route.path.endswith("snapshots") else body
    takes_it = route.takes and body.keys() <= route.takes.model_fields.keys()
    path = route.path.format(sandboxID=sandbox, templateID=template, buildID=sandbox, hash="abc")
    return http.request(route.method, path, json=body if takes_it else None)


def check_is_as_described(document, route, answer):
    assert answer.status_code in route.statuses, (route, answer.text)
    described = document["paths"][route.path][route.method.lower()]["responses"][str(answer.status_code)]
    assert bool(answer.content) == ("content" in described)
    if answer.content:
        schema = described["content"]["application/json"]["schema"]
        Draft202012Validator({**schema, "components": document["components"]}).validate(answer.json())
        assert answer.json()


def test_every_route_is_described_and_answers_as_described(api, daemon):
    with http_to(daemon) as anybody:
        document = anybody.get("/openapi.json").json()
    validate(document)
    sandbox = create(api, metadata={"a": "b"})["sandboxID"]
    last = ("/pause", "/templates/{templateID}", "/sandboxes/{sandboxID}")
    for route in sorted(OTHER_ROUTES, key=lambda route: route.method != "GET" and route.path.endswith(last)):
        if route.path.endswith("/pause"):
            sandbox = create(api)["sandboxID"]
        answer = ask(api, route, sandbox, "described" if "templates" in route.path else "base")
        check_is_as_described(document, route, answer)


def test_a_builds_routes_answer_as_described_and_only_to_its_tenant(daemon):
    own, other = (http_to(daemon, X_API_Key=daemon.token("--allow-build")) for _ in range(2))
    with own, other:
        document, (announcing, *routes) = own.get("/openapi.json").json(), BUILD_ROUTES
        check_is_as_described(document, announcing, made := own.post(announcing.path, json={"name": "a"}))
        for route in routes:
            path = route.path.format(hash="abc", **made.json())
            body = {"fromTemplate": "absent"} if route.method == "POST" else None
            assert other.request(route.method, path, json=body).status_code == 404
            check_is_as_described(document, route, own.request(route.method, path, json=body))
        assert "no template `absent`" in wait_until(lambda: own.get(path).json().get("reason"))["message"]


def test_to_a_stranger_every_route_acts_as_if_nothing_existed_and_without_a_token_none_answers(api, daemon):
    mine = create(api)
    sandbox = mine["sandboxID"]
    api.post(f"/sandboxes/{sandbox}/snapshots", json={"name": "guarded"})
    printed(daemon, mine, "echo -n mine >kept")
    with http_to(daemon, Authorization=f"Bearer {daemon.token('--allow-list')}") as stranger:
        for route in OTHER_ROUTES:
            theirs, missing = (
                ask(stranger, route, sandbox, "guarded"),
                ask(stranger, route, NOBODYS, "nothing"),
            )
            assert (
                theirs.text.replace(sandbox, NOBODYS)
                .replace(without_secret(sandbox), NOBODYS)
                .replace("guarded", "nothing")
                == missing.text
            )
            assert theirs.status_code == 404 or theirs.json() == []
        own = create(stranger)
        for key in ("", "vmp_" + "0" * 48, mine["envdAccessToken"], mine["trafficAccessToken"]):
            with http_to(daemon, X_API_Key=key) as nobody:
                assert {ask(nobody, route, sandbox, "guarded").json()["code"] for route in ROUTES} == {401}
        forged = own["envdAccessToken"].replace(own["sandboxID"], sandbox)
        for key, status in (
            ("", 401),
            (own["envdAccessToken"], 502),
            (forged, 502),
            (api.headers["x-api-key"], 502),
        ):
            for method, path, port in INSIDE:
                answers = []
                for target in (sandbox, NOBODYS):
                    with inside(daemon, {"sandboxID": target, "envdAccessToken": key}, port) as http:
                        answers.append(http.request(method, path, json={"code": "1"}))
                assert (
                    answers[0].status_code,
                    answers[0].text.replace(without_secret(sandbox), NOBODYS),
                ) == (
                    status,
                    answers[1].text,
                )
        stranger.delete(f"/sandboxes/{own['sandboxID']}")
    with pytest.raises(NotAllowed):
        Client(daemon.http(), mine["envdAccessToken"])
    assert printed(daemon, mine, "cat kept") == "mine"
    assert api.delete("/templates/guarded").status_code == 204
    assert mine["envdAccessToken"] not in "".join(
        path.read_text() for path in daemon.home.glob("audit/*.jsonl")
    )


def test_a_token_for_one_sandbox_connects_to_it_and_cannot_put_off_its_end(api, daemon):
    made = create(api, timeout=100)
    path = f"/sandboxes/{made['sandboxID']}"
    end = api.get(path).json()["endAt"]
    with daemon.client(api.headers["x-api-key"]) as client:
        minted = client.create_token(sandbox=made["sandboxID"])
    with http_to(daemon, X_API_Key=minted) as end_user:
        own = end_user.post(f"{path}/connect", json={"timeout": 9000}).json()
        assert end_user.post(f"{path}/timeout", json={"timeout": 9000}).status_code == 403
    assert (api.get(path).json()["endAt"], printed(daemon, own, "echo ok")) == (end, "ok\n")
    assert own["envdAccessToken"] != made["envdAccessToken"]


def test_a_page_in_a_browser_gets_nowhere(api):
    assert api.get("/v2/sandboxes", headers={"Host": "rebound.example"}).status_code == 421
    assert api.get("/v2/sandboxes", headers={"Origin": "https://page.example"}).status_code == 403


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"{", 400, "Invalid JSON"),
        (b"[" * 100_000, 400, "at most 10,000"),
        (b'{"timeout": -1}', 400, "timeout"),
        (b'{"timeout": NaN}', 400, "timeout"),
        (b'{"metadata": {"a": 1}}', 400, "metadata.a"),
        (b'{"envVars": {"A=": ""}}', 400, "`=` in its name"),
        (b'{"templateID": "../\\u0000"}', 404, "no template"),
        (b'{"templateID": ""}', 404, "no template"),
        (b'{"memoryMB": 4096}', 400, "max_memory_mib"),
        (b'{"network": {"denyOut": ["a.test"]}}', 400, "no address or range"),
        (b'{"network": {"exposeLocalhostPorts": false}}', 400, "exposeLocalhostPorts"),
        (b'{"novelty": true}', 400, "does not have the option `novelty`"),
        (bytes(17 << 20), 413, "limit of 16 MiB"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_bad_request_for_a_sandbox_names_its_fault_and_makes_none(api, body, status, words):
    answer = api.post("/v2/sandboxes", content=body)
    assert (answer.status_code, answer.json()["code"]) == (status, status)
    assert words in answer.json()["message"]
    assert api.get("/v2/sandboxes").json() == []


def test_other_bad_requests_get_clear_errors(api, daemon):
    for query in ("limit=0", "state=lost", "nextToken=x", "startedAfter=soon"):
        assert query.partition("=")[0] in api.get(f"/v2/sandboxes?{query}").json()["message"]
    for path, way in (("/teams", "token create"), ("/secrets", "`secrets`"), ("/v2/other", "/openapi.json")):
        assert (api.get(path).status_code, way in api.get(path).text) == (501, True)
    with http_to(daemon, X_API_Key=daemon.token()) as unlisted:
        assert "--allow-list" in unlisted.get("/v2/sandboxes").text
    with inside(daemon, create(api)) as http:
        for path, procedure in PROCEDURES.items():
            kind = "application/connect+json" if procedure.streams else "application/json"
            for body in (b"[", b"\0\0\0\0\1[", b"\1\0\0\0\2{}", b"\0\xff\xff\xff\xff"):
                assert (
                    b"invalid_argument"
                    in http.post(path, content=body, headers={"Content-Type": kind}).content
                )
        start = connect.frame({"process": {"cmd": "a\0b"}})
        streamed = {"Content-Type": "application/connect+json"}
        assert b"NUL" in http.post("/process.Process/Start", content=start, headers=streamed).content
        for watcher in ("x", "99"):
            assert (
                http.post("/filesystem.Filesystem/GetWatcherEvents", json={"watcherId": watcher}).status_code
                == 404
            )
        assert http.get("/", headers={"E2b-Sandbox-Port": "65536"}).status_code == 400


def test_an_upload_that_breaks_off_or_is_too_large_leaves_the_old_file(api, daemon):
    form = {"Content-Type": "multipart/form-data; boundary=b"}
    zipped = {"Content-Encoding": "gzip"}
    with inside(daemon, made := create(api)) as http:
        http.post("/files?path=kept", content=gzip.compress(b"o") + gzip.compress(b"ld"), headers=zipped)
        for body, headers, status in (
            (b'--b\r\nContent-Disposition: form-data; name="file"; filename="kept"\r\n\r\nnew', form, 400),
            (b"no form", form, 400),
            (gzip.compress(b"new" * 1000)[:-9], zipped, 400),
            (b"no gzip", zipped, 400),
            (gzip.compress(bytes(1 << 20)) * 600, zipped, 507),
            (b"new", {"X-Metadata-A": "x" * 5000}, 400),
        ):
            assert http.post("/files?path=kept", content=body, headers=headers).status_code == status
            assert http.get("/files?path=kept").content == b"old"
    assert ".vmpool" not in printed(daemon, made, "ls -A")


def test_the_operator_names_templates_and_can_withhold_sudo_ports_and_more(make_daemon, runtime):
    pools = {"default": {}, "strict": {"sudo": False, "min_ready": 0}}
    settings = {"templates": {"my-team/tool": "strict"}, "domain": "Boxes.example", "public_ports": False}
    sections = {"server": {"listen": "127.0.0.1:0"}, "quota": {"max_sandboxes": 1}}
    own = make_daemon(pools, e2b=settings, **sections).start()
    with http_to(own, X_API_Key=own.token(), Host="api.boxes.example") as api:
        made = create(api, templateID="my-team/tool")
        full = api.post("/v2/sandboxes", json={})
        assert (full.status_code, int(full.headers["retry-after"]) > 0) == (429, True)
        assert api.get("/", headers={"Host": f"80-{made['sandboxID']}.{made['domain']}"}).status_code == 403
    assert (made["domain"], made["templateID"]) == ("boxes.example", "my-team/tool")
    assert "does not allow it" in printed(own, made, "ln -s /etc/passwd planted; sudo true")
    with inside(own, made) as http:
        assert http.post("/files?path=planted", content=b"x").status_code == 403
        assert http.post("/files?path=/etc/new&username=root", content=b"x").status_code == 200
    limited = sections | {"quota": {"requests_per_s": 0.01}}
    assert own.reconfigure(settings_for(runtime, pools, **limited)).returncode == 0
    with inside(own, made) as http:
        # Each takes two calls of the service, and counts once.
        statuses = [
            http.post("/filesystem.Filesystem/MakeDir", json={"path": name}).status_code for name in "ab"
        ]
        assert statuses == [200, 429]
    refused = own.reconfigure(settings_for(runtime, e2b={"templates": {"base": "none"}}))
    assert re.search(r"e2b\.templates\.base names `none`.*default", refused.stderr)
