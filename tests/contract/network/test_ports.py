"""URLs to servers in a sandbox."""

import http.client
import json
import re
import socket
import time
from urllib.parse import urlsplit

import pytest
from websockets.sync.client import connect as open_websocket

from tests.support.assets import VITE
from tests.support.daemon import wait_until
from tests.support.guest import output_of, value_of
from tests.support.mcp import ask, over_stdio
from vmpool import BadRequest, SandboxGone
from vmpool.deadlines import SCALE

pytestmark = pytest.mark.slow

SERVER = """
import http.server, json, socket, threading
go_on, left = threading.Event(), threading.Event()
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(302 if self.path == "/moved" else 200)
        self.send_header("Location", f"http://{self.headers['Host']}/there")
        if self.path == "/own-name":
            self.send_header("Location", f"http://{socket.gethostname()}:8000/next")
            self.send_header("Set-Cookie", "a=b; Domain=localhost; Path=/")
        self.end_headers()
        if self.path == "/stream":
            self.wfile.write(b"first\\n")
            go_on.wait()
            self.wfile.write(b"second\\n")
            self.rfile.read()
            left.set()
        else:
            size = len(self.rfile.read(int(self.headers.get("Content-Length", 0))))
            self.wfile.write(json.dumps({"path": self.path, "size": size, **self.headers}).encode())
    do_POST = do_GET
    def log_message(self, *_):
        pass
class Server(http.server.ThreadingHTTPServer):
    address_family = socket.AF_INET6 if ":" in ADDRESS else socket.AF_INET
    server_bind = lambda self: self.socket.bind(self.server_address)
threading.Thread(target=Server((ADDRESS, 8000), Handler).serve_forever).start()
"""


def serve(box, address="127.0.0.1"):
    value_of(box, f"ADDRESS = {address!r}\n{SERVER}")
    return box.url(8000)


def dial(daemon, port):
    with daemon.inside():
        return socket.create_connection(("127.0.0.1", port), 60 * SCALE)


def get(daemon, url, body=None, port=None, **headers):
    """Sends any name to loopback, as a browser does with `.localhost`."""
    parts = urlsplit(url)
    way = http.client.HTTPConnection(parts.netloc)
    way.sock = dial(daemon, port or parts.port)
    headers = {name.replace("_", "-"): value for name, value in {"Connection": "close", **headers}.items()}
    way.request("POST" if body else "GET", url.partition(parts.netloc)[2] or "/", body, headers)
    return way.getresponse()


def has_lapsed(daemon, url):
    try:
        return get(daemon, url).status == 404
    except ConnectionResetError:  # A request that is under way when its URL lapses is cut.
        return False


def own_origin(daemon, url):
    response = get(daemon, url, Sec_Fetch_Dest="document")
    assert response.status == 307
    return response.headers["Location"].rstrip("/")


@pytest.mark.lab
@pytest.mark.parametrize("name", ["$(hostname)", "$(hostname -I | grep -o '^[0-9][0-9.]*' || echo 0.0.0.0)"])
def test_a_server_on_the_guests_own_name_or_address_is_reached_from_outside_and_inside(online, client, name):
    with client.create("closed") as box:
        address = output_of(box, f"echo {name}").strip()
        assert get(online, serve(box, address)).status == 200
        assert json.loads(output_of(box, f"curl -sSf http://{address}:8000/a"))["path"] == "/a"


def test_a_sites_redirects_cookies_and_referrers_work_at_its_url(online, client):
    with client.create("closed") as box:
        origin = own_origin(online, serve(box))
        response = get(online, f"{origin}/own-name", Referer=f"{origin}/form?a=b")
        assert response.headers.get_all("Location") == ["/there", "/next"]
        assert response.headers["Set-Cookie"] == "a=b; Path=/"
        assert json.load(response)["Referer"] == "http://localhost:8000/form?a=b"


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_a_url_leads_to_a_server_on_the_guests_loopback_until_it_is_revoked(online, client, address):
    with client.create("closed") as box:
        early = get(online, box.url(8000))
        assert (early.status, early.read()) == (502, b"Nothing listens on port 8000 in the sandbox.\n")
        url = serve(box, address)
        seen = json.load(get(online, f"{url}/a/b?c=d", bytes(1 << 20)))
        assert (seen["path"], seen["size"], seen["Host"]) == ("/a/b?c=d", 1 << 20, "localhost:8000")
        assert box.url(8000) == url != box.url(8001)
        for guess in (url[:-1], url.rpartition("/")[0], url.rpartition("/")[0] + "/" + box.id):
            assert get(online, guess).status == 404
        stream = get(online, f"{url}/stream")
        assert stream.readline() == b"first\n"
        value_of(box, "go_on.set()")
        assert stream.readline() == b"second\n"
        box.revoke_url(8000)
        with pytest.raises(ConnectionResetError):
            stream.read()
        assert get(online, url).status == 404
        url = box.url(8000)
        assert get(online, url).status == 200
    wait_until(lambda: has_lapsed(online, url))
    with pytest.raises(SandboxGone):
        box.url(8000)


def test_an_end_users_url_lapses_with_their_token(online, client, box):
    owners, token = serve(box), client.create_token(sandbox=box.id)
    with online.client(token) as end_user:
        theirs = end_user.get(box.id).url(8000)
    assert get(online, theirs).status == 200
    client.revoke_token(token)
    wait_until(lambda: has_lapsed(online, theirs))
    assert get(online, owners).status == 200


def test_a_visitor_who_leaves_frees_the_guests_connection(online, box):
    with get(online, f"{serve(box)}/stream") as stream:
        assert stream.readline() == b"first\n"
        value_of(box, "go_on.set(); Server.handle_error = lambda *_: left.set()")
    assert value_of(box, "left.wait()") == "True"


def test_a_client_that_stops_writing_still_gets_its_answer(online, box):
    url = urlsplit(serve(box))
    with dial(online, url.port) as way:
        way.sendall(f"GET {url.path}/page HTTP/1.0\r\n\r\n".encode())
        way.shutdown(socket.SHUT_WR)
        assert b'"path": "/page"' in way.makefile("rb").read()


def test_pages_have_an_origin_each_and_never_see_an_api_token(online, client, box):
    url, token = serve(box), online.cli("token", "create", "visitor").stdout.strip()
    origin = own_origin(online, url)
    assert origin != own_origin(online, box.url(8001))
    assert re.fullmatch(r"http://[0-9a-f]{8}[a-z2-7]{32}\.localhost:\d+", origin)
    assert urlsplit(origin).port != int(client.status()["listen"].rpartition(":")[2])
    assert get(online, url).headers["Content-Security-Policy"] == "sandbox"
    assert get(online, origin).headers["Content-Security-Policy"] is None
    carriers = {"Authorization": f"Bearer {token}", "X_API_Key": token, "Cookie": f"key={token}"}
    seen = json.load(get(online, f"{origin}/?key={token}", Origin=origin, X_Own="kept", **carriers))
    assert token[4:] not in repr(seen)
    assert (seen["Origin"], seen["X-Own"]) == ("http://localhost:8000", "kept")
    seen = json.load(get(online, origin, Authorization="Bearer of-the-app", Origin="http://other.test"))
    assert (seen["Authorization"], seen["Origin"]) == ("Bearer of-the-app", "http://other.test")
    assert get(online, f"{origin}/moved").headers["Location"] == "/there"
    assert get(online, f"{url}/moved").headers["Location"] == f"{urlsplit(url).path}/there"


def test_vite_serves_its_page_and_its_websocket(online, client):
    with client.create("closed") as box:
        with (VITE.require() / "vite.tar").open("rb") as archive:
            box.write_file("vite.tar", archive)
        box.write_file("index.html", '<h1>Served by Vite</h1><script type="module" src="/main.js"></script>')
        output_of(box, "tar xf vite.tar && echo 'console.log(1)' >main.js")
        job = box.start("node_modules/.bin/vite")
        wait_until(lambda: "Local" in job.read(wait_s=1).stdout or not job.running, 120)
        url = box.url(5173)
        origin = own_origin(online, url)
        assert "Blocked request" in output_of(box, "curl -s -H 'Host: some.test' http://localhost:5173/")
        for address in (url, origin):
            assert b"Served by Vite" in get(online, address).read()
        assert b"console.log(1)" in get(online, f"{origin}/main.js").read()
        key = re.search(r'wsToken = "(.*?)"', get(online, f"{origin}/@vite/client").read().decode())[1]
        options = {"sock": dial(online, urlsplit(url).port), "origin": origin, "subprotocols": ["vite-hmr"]}
        with open_websocket(f"ws{origin[4:]}/?token={key}", open_timeout=60 * SCALE, **options) as updates:
            assert json.loads(updates.recv(60 * SCALE)) == {"type": "connected"}
            box.write_file("main.js", "console.log(2)")
            assert json.loads(updates.recv(60 * SCALE))["type"] == "full-reload"


def test_traffic_to_a_url_keeps_a_sandbox_from_being_idle_and_resumes_one_that_was(online, client):
    with client.create("closed", idle_timeout_s=3 * SCALE) as box:
        url = serve(box)
        for _ in range(10):
            time.sleep(0.5 * SCALE)
            assert get(online, url).status == 200
            assert not client.get(box.id).paused
        wait_until(lambda: client.get(box.id).paused)
        assert get(online, url).status == 200


async def test_the_command_line_and_the_tool_give_the_same_url(online, box):
    url = serve(box)
    assert online.cli("url", box.id, 8000).stdout == f"{url}\n"
    async with over_stdio(online) as mcp:
        assert await ask(mcp, "port_url", port=8000, sandbox_id=box.id) == [url]
    assert online.cli("url", "--revoke", box.id, 8000).returncode == 0
    assert get(online, url).status == 404
    with pytest.raises(BadRequest, match="Bad port"):
        box.url(65536)
    with pytest.raises(BadRequest, match="limit of 64 URLs"):
        for port in range(1, 66):
            box.url(port)


def test_a_configured_domain_gives_each_url_a_name(make_daemon):
    daemon = make_daemon(ports={"listen": "127.0.0.1:0", "url": "https://*.Sandboxes.test"}).start()
    with daemon.client() as client, client.create() as box:
        url, port = serve(box), int(client.status()["ports_listen"].rpartition(":")[2])
        key = re.fullmatch(r"https://(\w{40})\.sandboxes\.test", url)[1]
        assert json.load(get(daemon, url, port=port, Origin=url))["Origin"] == "http://localhost:8000"
        assert get(daemon, f"http://127.0.0.1:{port}/{key}/").status == 404
