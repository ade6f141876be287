"""What a sandbox can reach, against a resolver and servers that note all they see."""

import hashlib
import time

import pytest

from tests.support.fetching import curl, denied, fetched, teach_to_connect
from tests.support.guest import error_of, output_of, value_of
from tests.support.mcp import ask, over_stdio
from tests.support.world import HOST, NAMED_PRIVATE, PRIVATE, SERVER, SERVER_V6
from vmpool import BadRequest, NotAllowed


@pytest.mark.lab
def test_names_and_connections_follow_one_policy(client, world):
    with client.create("closed") as offline:
        done = curl(offline, "http://allowed.test/", "http://other.test/", f"http://{SERVER}/")
        assert (done.stdout, done.denied) == ("", ["allowed.test", "other.test", SERVER])
        assert "this sandbox has no network" in done.notes[0]
    assert (world.questions, world.connections) == ([], [])
    with client.create(allow=["allowed.test"]) as box:
        assert fetched(box, "http://allowed.test/") == "this is allowed.test"
        for _ in range(2):
            done = curl(box, "http://other.test/")
            assert (done.stdout, done.denied) == ("", ["other.test"])
        assert done.notes == [
            "The network policy stopped other.test (not allowed). "
            "Trying again will not help: this sandbox may reach only allowed.test."
        ]
        assert box.run_command("true").denied == []
    assert set(world.questions) == {"allowed.test"}
    assert len(world.connections) == 1


def test_plain_http_to_an_allowed_name_cannot_ask_for_another_site(box):
    teach_to_connect(box)
    ask = """
def ask(*sites):
    way = connect("allowed.test", 80)
    way.sendall(b"".join(b"GET / HTTP/1.1\\r\\nHost: %s\\r\\n\\r\\n" % site for site in sites))
    return way.recv(12)
"""
    assert value_of(box, f"{ask}ask(b'allowed.test:80')").endswith(" 200'")
    for sites in ("b'other.test'", "b'allowed.test', b'other.test'"):
        cell = box.run_code(f"ask({sites})")
        assert (cell.denied, "200" in (cell.value or "")) == (["other.test"], False)


def test_wildcards_ports_and_denials(box, world):
    for url in ("a.wild.test", "a.b.wild.test", "ports.test:8080", "ALLOWED.test.", "six.test"):
        assert fetched(box, f"http://{url}/").startswith("this is ")
    assert world.connections[-1] == SERVER_V6
    world.forget()
    for host in ("wild.test", "notwild.test", "bad.wild.test", "allowed.test.other.test", SERVER):
        assert denied(box, f"http://{host}/") == [host]
    assert world.questions == []
    assert denied(box, "http://ports.test/") == ["ports.test:80"]
    assert denied(box, "http://missing.test/") == []
    assert world.connections == []


def test_an_allowed_name_that_leads_to_a_closed_range_is_not_dialled(box, world):
    names = ["private.test", "loopback.test", "mapped.test", "host.test"]
    done = curl(box, *(f"http://{name}/" for name in names))
    assert (done.stdout, done.denied, world.connections) == ("", names, [])
    assert PRIVATE not in repr(done)
    fetched(box, "http://mixed.test/", "http://internal.test/", f"http://{NAMED_PRIVATE}/")
    assert world.connections == [SERVER, NAMED_PRIVATE, NAMED_PRIVATE]


@pytest.mark.lab
def test_the_public_internet_holds_neither_the_host_nor_the_daemon_nor_a_sandbox(client, online, world):
    with client.create("public") as box, client.create("public") as other:
        value_of(
            other, "import socket; listener = socket.create_server(('', 8000)); listener.setblocking(False)"
        )
        urls_port = other.url(8000).split("/")[2].partition(":")[2]
        assert world.host.run("curl", "-s", "--noproxy", "*", f"http://{HOST}:7420/healthz") == "ok\n"
        places = [f"{HOST}:7420", f"loopback.test:{urls_port}", "host.test", PRIVATE, "192.168.241.1:7420"]
        done = curl(box, *(f"http://{place}/healthz" for place in places))
        assert (done.stdout, done.denied) == ("", [place.partition(":")[0] for place in places])
        # Every microVM has this address, so it leads only back to the caller.
        assert curl(box, "http://192.168.241.2:8000/").exit_code != 0
        assert error_of(other, "listener.accept()").name == "BlockingIOError"
        assert world.connections == []
        assert denied(box, "http://other.test:8080/") == ["other.test:8080"]
        assert fetched(box, "http://other.test/", f"http://{SERVER}/").count("this is") == 2


def test_a_caller_can_only_narrow_its_pool(client, box, world):
    for rule in ("other.test", "*", "*.test", "ports.test:80", "bad.wild.test", "10.9.0.0/24"):
        for attempt in (lambda rules: client.create(allow=rules), box.set_network):
            with pytest.raises(NotAllowed, match="does not allow") as refused:
                attempt(["allowed.test", rule])
            assert f"`{rule}`" in str(refused.value)
    with pytest.raises(NotAllowed, match="allows no network"):
        client.create("closed", allow=["allowed.test"])
    with pytest.raises(BadRequest, match=r"Bad deny: the rule `a b` is wrong"):
        client.create(deny=["a b"])
    assert len(client.list()) == 1
    box.set_network(["ports.test", "*.wild.test", "@credentialed"], deny=["a.wild.test"])
    for place in ("ports.test:80", "bad.wild.test", "a.wild.test", "allowed.test"):
        assert denied(box, f"http://{place}/") == [place]
    assert fetched(box, "http://b.wild.test/", "http://ports.test:8080/", "http://api.test/")
    once = client.run_code("curl -sf http://allowed.test/", "bash", allow=[])
    assert (once.stdout, once.denied) == ("", ["allowed.test"])


@pytest.mark.lab
def test_a_tighter_policy_cuts_open_connections_and_spares_the_rest(box):
    teach_to_connect(box)
    value_of(box, "cut, kept = greeted('a.wild.test'), greeted('allowed.test')")
    box.set_network(["allowed.test"])
    cell = box.run_code("cut.sendall(b'more'); cut.recv(9)")
    assert (cell.error.name, cell.denied) == ("ConnectionResetError", ["a.wild.test"])
    assert value_of(box, "kept.sendall(b'more'); kept.recv(9)") == "b'more'"
    box.set_network(reset=True)
    assert (
        value_of(box, "last = greeted('a.wild.test'); last.shutdown(1); last.makefile().read()") == "'bye\\n'"
    )


@pytest.mark.lab
def test_the_next_sandbox_keeps_nothing_of_the_last(client, online, world):
    """Every guest has the same addresses and the same proxy port."""
    with client.create() as last:
        teach_to_connect(last)
        address = value_of(last, "way = greeted('allowed.test'); way.getpeername()[0]").strip("'")
        last.start("sleep 1; curl http://other.test/")
        url = last.url(8000)
    world.forget()
    with client.create("closed") as box:
        assert box.run_command("echo $API_TOKEN; ls /usr/local/share/ca-certificates").stdout == "\n"
        assert denied(box, "http://allowed.test/") == ["allowed.test"]
        assert curl(box, f"http://{address}:7/").stdout == ""
        assert world.host.run("curl", "-s", "--noproxy", "*", url).startswith("No sandbox is at this URL")
    assert world.connections == []


def test_tls_cannot_ask_an_allowed_address_for_another_name(box, world):
    box.write_file("ca.pem", world.ca_file.read_bytes())
    assert fetched(box, "--cacert", "ca.pem", "https://allowed.test/") == "this is allowed.test"
    world.forget()
    fronted = ("--cacert", "ca.pem", "--connect-to", "other.test:443:allowed.test:443", "https://other.test/")
    assert (denied(box, *fronted), world.requests) == (["other.test"], [])


@pytest.mark.slow
def test_a_server_name_that_is_no_text_is_denied_and_leaves_no_traceback(online, box):
    teach_to_connect(box)
    code = """
import contextlib, ssl
hello = ssl.MemoryBIO()
with contextlib.suppress(ssl.SSLWantReadError):
    ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), hello, False, "a.test").do_handshake()
way = greeted("allowed.test")
way.sendall(hello.read().replace(b"a.test", b"\\xff.test"))
way.recv(1)
"""
    cell = box.run_code(code)
    assert (cell.error.name, cell.denied) == ("ConnectionResetError", ["allowed.test:7"])
    assert "UnicodeDecodeError" not in online.log()


@pytest.mark.slow
def test_large_transfers_arrive_whole_in_both_directions(box):
    block = bytes(range(256)) * (1 << 16)
    digest = hashlib.sha256(block).hexdigest()
    for way in ((), ("--proxytunnel",)):
        fetched(box, *way, "-o", "file", f"http://allowed.test/bytes?n={len(block)}")
        assert fetched(box, *way, "--data-binary", "@file", "http://allowed.test/digest") == digest


@pytest.mark.slow
def test_connections_and_bandwidth_are_limited(client):
    with client.create("public") as box:
        teach_to_connect(box)
        value_of(box, "held = [greeted('other.test') for _ in range(8)]")
        cell = box.run_code("greeted('other.test')")
        assert cell.error
        assert "beyond the limit of 8" in cell.notes[0]
        value_of(box, "for way in held: way.shutdown(1); way.makefile().read(); way.close()")
        began = time.monotonic()
        output_of(box, "curl -sfZ --parallel-immediate -o 'part#1' 'http://other.test/bytes?n=1048576&[1-3]'")
        # Only a lower bound, which a slow host cannot break.
        assert time.monotonic() - began > 2.5


@pytest.mark.slow
def test_the_usual_programs_need_no_settings(box, world):
    box.write_file("ca.pem", world.ca_file.read_bytes())
    python = "import urllib.request as u; u.urlopen('http://allowed.test/').read().decode()"
    assert value_of(box, python) == "'this is allowed.test'"
    assert (
        value_of(box, "await (await fetch('https://api.test/')).text()", "javascript") == "'this is api.test'"
    )
    script = """
        const get = (url) => new Promise((done, fail) =>
          require(url.split(":")[0]).get(url, done).on("error", fail)).then(require("stream/consumers").text);
        const local = require("http").createServer((_, r) => r.end("local")).listen(8000).unref();
        (async () => {
          for (const url of ["http://allowed.test/", "https://api.test/", "http://localhost:8000/"])
            console.log(await get(url), await (await fetch(url)).text());
          await fetch("https://other.test/").catch(() => console.log("stopped"));
          process.exit();
        })();
    """
    done = box.run_command("node", stdin=script)
    pages = ["this is allowed.test", "this is api.test", "local"]
    assert done.stdout.splitlines() == [*(f"{page} {page}" for page in pages), "stopped"], done
    assert done.denied == ["other.test"]
    world.forget()
    box.run_command("npm view --registry https://api.test/ some-package")
    box.run_command("/usr/lib/apt/apt-helper download-file http://allowed.test/by-apt /tmp/file", user="root")
    assert {("api.test", "/some-package"), ("allowed.test", "/by-apt")} <= {
        seen[:2] for seen in world.requests
    }


@pytest.mark.slow
def test_pip_installs_from_an_allowed_index(client, world):
    with client.create("public", allow=["index.test"]) as box:
        box.write_file("ca.pem", world.ca_file.read_bytes())
        output_of(box, "pip install --cert ca.pem --index-url https://index.test/simple tinydemo")
        assert value_of(box, "import tinydemo; tinydemo.answer") == "42"


@pytest.mark.slow
async def test_a_model_and_a_shell_user_learn_what_was_stopped(online, client):
    async with over_stdio(online) as mcp:
        assert "stopped other.test" in (await ask(mcp, "run_command", command="curl https://other.test"))[-1]
        (created,) = await ask(mcp, "create_sandbox", pool="public")
        assert "may reach the public internet" in created
        await ask(mcp, "kill_sandbox", sandbox_id=created.split()[0].removeprefix("sandbox_id="))
    done = online.cli("run", "--no-network", "-l", "bash", "-c", "curl -sf http://allowed.test")
    assert "vmpool: The network policy stopped allowed.test" in done.stderr
    with client.get(online.cli("create", "--allow", "allowed.test", "--deny", "*:25").stdout.strip()) as box:
        assert online.cli("network", box.id).stdout == "allow allowed.test\ndeny *:25\n"
        assert online.cli("network", box.id, "--no-network").stdout == "no network\n"
        job = box.start("curl http://allowed.test")
        assert job.wait().denied == ["allowed.test"]
        assert "allow *.wild.test\n" in online.cli("network", box.id, "--reset").stdout


@pytest.mark.gvisor
def test_a_program_that_ignores_the_proxy_is_told_of_it(box, world):
    cell = box.run_code("import socket; socket.create_connection(('allowed.test', 80))")
    assert "through the HTTP and SOCKS5 proxy in $HTTPS_PROXY" in cell.notes[0]
    assert (world.questions, world.connections) == ([], [])
