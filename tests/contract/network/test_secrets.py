"""A secret reaches its host, and neither another host nor the sandbox."""

import base64
import subprocess

import pytest

from tests.support.fetching import curl, fetched, teach_to_connect
from tests.support.guest import output_of, value_of
from tests.support.world import TOKEN

pytestmark = pytest.mark.slow

PLACEHOLDER = "vmpool-api-token-placeholder"
BEARER = ("-H", f"Authorization: Bearer {PLACEHOLDER}")


def hosts_that_saw_it(world):
    return [host for host, *rest in world.requests if TOKEN in repr(rest)]


def test_git_clones_with_a_token_that_is_nowhere_in_the_guest(online, box, world, tmp_path):
    world.make_repository()
    assert box.run_command("git clone https://bot:guess@git.test/repository.git").exit_code != 0
    clone = 'GIT_TRACE_CURL=$PWD/trace GIT_TRACE_REDACT=0 git clone "https://bot:$API_TOKEN@git.test/repository.git"'
    assert output_of(box, f"{clone} && cat repository/README") == "cloned\n"
    # From the host's side: all of the guest's memory and disk, the snapshot, the state and the log.
    needles = [TOKEN.encode(), base64.b64encode(f"bot:{TOKEN}".encode())]
    found = search_machine(online.record_of(box), [*needles, f"bot:{PLACEHOLDER}".encode()])
    assert found == {f"bot:{PLACEHOLDER}".encode()}
    patterns = [part for needle in needles for part in (b"-e", needle)]
    files = ["grep", "-rlF", "--devices=skip", *patterns, online.home]
    assert subprocess.run(files, stdout=subprocess.PIPE).stdout == b""


def search_machine(record, needles):
    """Looks through the pages that the runtime's process has mapped, and those of the guest's files."""
    found = set()
    with open(f"/proc/{record['pid']}/maps") as maps, open(f"/proc/{record['pid']}/mem", "rb", 0) as memory:
        for fields in map(str.split, maps):
            start, end = (int(part, 16) for part in fields[0].split("-"))
            if fields[1].startswith("rw"):
                for offset in range(start, end, 16 << 20):
                    memory.seek(offset)
                    block = read_or_nothing(memory, min(end - offset, (16 << 20) + 256))
                    found |= {needle for needle in needles if needle in block}
    return found


def read_or_nothing(memory, size):
    try:
        return memory.read(size)
    except OSError:
        return b""


def test_a_server_that_echoes_the_secret_gives_the_guest_a_mask(box, world):
    page = fetched(box, "--include", "--compressed", *BEARER, "https://api.test/echo")
    assert hosts_that_saw_it(world) == ["api.test"]
    assert page.count(f"Bearer {'*' * len(TOKEN)}") == 2
    page = fetched(box, "--include", "--user", f"me:{PLACEHOLDER}", "https://api.test/echo")
    assert page.count(f"Basic {'*' * len(base64.b64encode(f'me:{TOKEN}'.encode()))}") == 2


def test_a_secret_goes_to_no_other_host_and_in_no_other_place(box, world):
    output_of(box, "cat /etc/ssl/certs/ca-certificates.crt - >both.pem", stdin=world.ca_file.read_bytes())
    follow = ("--cacert", "both.pem", "--location-trusted", *BEARER)
    for to in ("https://allowed.test/", "http://api.test/"):
        assert fetched(box, *follow, f"https://api.test/redirect?to={to}").startswith("this is")
    assert hosts_that_saw_it(world) == ["api.test"] * 2
    assert [path for _, path, headers in world.requests if PLACEHOLDER in headers["Authorization"]] == [
        "/"
    ] * 2
    world.forget()
    fetched(box, "-H", f"X-Note: {PLACEHOLDER}", "--data", PLACEHOLDER, f"https://api.test/{PLACEHOLDER}")
    assert (len(world.requests), hosts_that_saw_it(world)) == (1, [])
    world.forget()
    for trick in (
        ("-H", "Host: allowed.test"),
        ("-H", "Host: api.test:8443"),
        ("-H", "Host: git.test"),
        ("--request-target", "https://allowed.test/"),
    ):
        done = curl(box, *BEARER, *trick, "https://api.test/")
        assert ("421" in done.stderr, len(done.denied)) == (True, 1), done
    assert world.requests == []


def test_a_server_that_cannot_prove_its_name_gets_no_request(box, world):
    done = box.run_command(f"curl -s -H '{BEARER[1]}' https://forged.test/")
    assert done.stdout.startswith("The certificate of forged.test is not valid: Hostname mismatch")
    assert world.requests == []


def test_tls_is_ended_only_for_the_secrets_hosts_and_pools(client, box, world):
    with client.create("public") as outsider:
        assert "certificate" in curl(box, "https://allowed.test/").stderr
        outsider.write_file("ca.pem", world.ca_file.read_bytes())
        assert fetched(outsider, "--cacert", "ca.pem", *BEARER, "https://api.test/") == "this is api.test"
        assert hosts_that_saw_it(world) == []


def test_every_request_on_a_connection_is_checked(box, world):
    teach_to_connect(box)
    code = """
import ssl
def ask(*requests):
    way = ssl.create_default_context().wrap_socket(connect("api.test", 443), server_hostname="api.test")
    way.sendall("".join(requests).replace("\\n", "\\r\\n").encode())
    return [part[:3] for part in way.makefile().read().split("HTTP/1.1 ")[1:]]
def get(host, more=""):
    return f"GET / HTTP/1.1\\nHost: {host}\\nAuthorization: {os.environ['API_TOKEN']}\\n{more}\\n"
both = get("api.test", "Content-Length: 5\\nTransfer-Encoding: chunked\\n") + "0\\n\\n"
two_hosts = get("api.test", "Host: other.test\\n")
ask(get("api.test"), get("api.test"), get("other.test")), ask(both), ask(two_hosts)
"""
    assert value_of(box, code) == "(['200', '200', '421'], ['400'], ['400'])"
    assert (hosts_that_saw_it(world), len(world.connections)) == (["api.test"] * 2, 1)
