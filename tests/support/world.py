"""A small internet: a namespace for a daemon, and one with a resolver and servers that note all they see."""

import base64
import gzip
import hashlib
import os
import socket
import socketserver
import ssl
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, urlsplit

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset
import trustme

from tests.support.namespaces import Namespace
from tests.support.wheels import WHEEL, tiny_wheel

# These ranges are set aside for documentation, and the policy takes them for public.
HOST, SERVER, SERVER_V6 = "203.0.113.1", "203.0.113.10", "2001:db8::10"
PRIVATE, NAMED_PRIVATE = "10.9.0.10", "10.9.0.11"
ECHO_PORT = 7
TOKEN = "tok_" + os.urandom(16).hex()

_RECORDS = {
    "private.test": [PRIVATE],
    "internal.test": [NAMED_PRIVATE],
    "loopback.test": ["127.0.0.1"],
    "mapped.test": [f"::ffff:{PRIVATE}"],
    "host.test": [HOST],
    "mixed.test": [PRIVATE, SERVER],
    "six.test": [SERVER_V6],
    "missing.test": [],
}
_CERTIFIED = ("allowed.test", "other.test", "index.test", "git.test", "api.test")


class _Server(socketserver.ThreadingTCPServer):
    address_family = socket.AF_INET6
    daemon_threads = True
    request_queue_size = 256
    tls = None

    def finish_request(self, request, client_address):
        self.world.connections.append(request.getsockname()[0].removeprefix("::ffff:"))
        with suppress(OSError):
            super().finish_request(
                self.tls.wrap_socket(request, True) if self.tls else request, client_address
            )


class _Echo(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.sendall(b"hello\n")
        while data := self.request.recv(1 << 16):
            self.request.sendall(data)
        self.request.sendall(b"bye\n")


class _Resolver(socketserver.BaseRequestHandler):
    def handle(self):
        query = dns.message.from_wire(self.request[0])
        (question,), response = query.question, dns.message.make_response(query)
        name = question.name.to_text().rstrip(".")
        self.server.world.questions.append(name)
        if not (addresses := _RECORDS.get(name, [SERVER])):
            response.set_rcode(dns.rcode.NXDOMAIN)
        if wanted := [a for a in addresses if (":" in a) == (question.rdtype == dns.rdatatype.AAAA)]:
            response.answer.append(dns.rrset.from_text(question.name, 0, "IN", question.rdtype, *wanted))
        self.request[1].sendto(response.to_wire(), self.client_address)


class _Web(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def log_message(self, *_):
        pass

    def answer(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in {**headers, "Content_Length": len(body)}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        self.do_GET(self.rfile.read(int(self.headers["Content-Length"])))

    def do_GET(self, body=b""):
        self.server.world.requests.append((self.headers["Host"], self.path, dict(self.headers)))
        url = urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        if url.path.startswith("/repository.git/"):
            self.serve_git(url, body)
        elif url.path == "/simple/tinydemo/":
            self.answer(f'<a href="/{WHEEL}">{WHEEL}</a>'.encode(), Content_Type="text/html")
        elif url.path == f"/{WHEEL}":
            self.answer(tiny_wheel())
        elif url.path.startswith("/files/"):
            file = self.server.world.directory / url.path.rpartition("/")[2]
            self.answer(*([file.read_bytes()] if file.is_file() else [b"", 404]))
        elif url.path == "/bytes":
            self.answer(bytes(range(256)) * (int(query["n"]) // 256))
        elif url.path == "/digest":
            self.answer(hashlib.sha256(body).hexdigest().encode())
        elif url.path == "/redirect":
            self.answer(b"", 307, Location=query["to"])
        elif url.path == "/echo":
            text, packed = str(self.headers).encode(), "gzip" in self.headers.get("Accept-Encoding", "")
            encoding = {"Content_Encoding": "gzip"} if packed else {}
            self.answer(
                gzip.compress(text) if packed else text, X_Seen=self.headers["Authorization"], **encoding
            )
        else:
            self.answer(f"this is {self.headers['Host']}".encode())

    def serve_git(self, url, body):
        if self.headers["Authorization"] != "Basic " + base64.b64encode(f"bot:{TOKEN}".encode()).decode():
            self.answer(b"", 401, WWW_Authenticate='Basic realm="git"')
            return
        env = {
            "GIT_PROJECT_ROOT": self.server.world.directory,
            "GIT_HTTP_EXPORT_ALL": "1",
            "PATH_INFO": url.path,
            "QUERY_STRING": url.query,
            "REQUEST_METHOD": self.command,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
        }
        output = subprocess.run(["git", "http-backend"], input=body, env=env, capture_output=True).stdout
        head, _, content = output.partition(b"\r\n\r\n")
        self.answer(content, **dict(line.split(": ", 1) for line in head.decode().split("\r\n")))


class World:
    def __init__(self, directory):
        self.directory = directory
        self.questions, self.connections, self.requests = [], [], []
        self.host, self._outside = Namespace(), Namespace()
        self.host.link(
            self._outside, [HOST, "10.9.0.1", "2001:db8::1"], [SERVER, PRIVATE, NAMED_PRIVATE, SERVER_V6]
        )
        authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert(*_CERTIFIED).configure_cert(tls)
        self.ca_file, self.token_file = directory / "ca.pem", directory / "token"
        authority.cert_pem.write_to_path(self.ca_file)
        self.token_file.write_bytes(f"\ufeff{TOKEN}\r\n".encode())
        with self._outside.entered():
            self._servers = [
                *(_Server(("::", port), _Web) for port in (443, 80, 8080)),
                _Server(("::", ECHO_PORT), _Echo),
                socketserver.UDPServer((SERVER, 53), _Resolver),
            ]
        with self.host.entered():
            self._servers.append(_Server(("::", 80), _Web))
        self._servers[0].tls = tls
        for server in self._servers:
            server.world = self
            threading.Thread(target=server.serve_forever, args=[0.5], daemon=True).start()

    def settings(self):
        secret = {"hosts": ["git.test", "api.test", "forged.test"], "value_file": str(self.token_file)}
        return {
            "network": {"resolvers": [SERVER], "ca_file": str(self.ca_file)},
            "secrets": {"api-token": secret},
        }

    def make_repository(self):
        script = (
            "git init -q repository.git && cd repository.git && echo cloned >README && git add README && "
            "git -c user.name=test -c user.email=test@example.com commit -qm first"
        )
        subprocess.run(script, shell=True, cwd=self.directory, check=True)

    def forget(self):
        for seen in (self.questions, self.connections, self.requests):
            seen.clear()

    def close(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()
        self.host.close()
        self._outside.close()
