"""The parsers that vmpool wrote. Each has sound inputs to mutate, and the errors that it may raise."""

import asyncio
import json
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace

import dns.message
import msgpack

from guest_agent import protocol
from vmpool import BadRequest, limits
from vmpool.building import containerfile
from vmpool.building.stages import Interpreter
from vmpool.fronts.bodies import JsonCheck
from vmpool.gateway.dns import DnsServer
from vmpool.gateway.host_headers import HostReader, UnreadableRequest
from vmpool.gateway.server_name import UnreadableHello, peek_server_name
from vmpool.images.templates import Template
from vmpool.monitor import linux_audit, sentry, watch
from vmpool.rpc import requests, wire
from vmpool.rpc.bounds import FrameCheck

EPOCH = b"12345678"
_loop = asyncio.new_event_loop()


@dataclass(frozen=True)
class Target:
    parse: Callable[[bytes], object]
    seeds: list[bytes]
    refusals: tuple[type[Exception], ...] = ()


def depth_of(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if inner is None else 1 + max(map(depth_of, inner), default=0)


def rpc_frame(body):
    FrameCheck(len(body)).advance(frame := bytearray(len(body).to_bytes(4) + body))
    with suppress(ValueError, msgpack.UnpackException):
        message = wire.take_message(frame)
        assert depth_of(message) <= limits.MAX_DEPTH
        for model in (requests.Create, requests.RunCommand, requests.WriteFile):
            with suppress(BadRequest):
                requests.parse(model, message[2] if isinstance(message, list) and message[2:] else message)


def json_body(body):
    check = JsonCheck()
    for start in range(0, len(body), 7):
        check.feed(body[start : start + 7])
    with suppress(ValueError):
        assert depth_of(json.loads(body.decode())) <= limits.MAX_DEPTH


def agent_frames(data):
    for reader in (protocol.FrameReader(), protocol.FrameReader(EPOCH)):
        assert all(type(message[0]) is int for message in reader.feed(data))


def client_hello(name):
    outgoing, context = ssl.MemoryBIO(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, False, name).do_handshake()
    return outgoing.read()


def tls_hello(data):
    async def read():
        return blocks.pop(0) if blocks else b""

    blocks, unread = [block for block in (data[:1], data[1:100], data[100:]) if block], []
    _loop.run_until_complete(peek_server_name(SimpleNamespace(read=read, unread=unread.append)))
    assert b"".join(unread + blocks) == data


def dns_query(packet):
    async def resolve(name, _):
        return [name] if name.endswith(".test") else []

    _loop.run_until_complete(DnsServer(SimpleNamespace(resolve=resolve)).answer(packet))


def container_file(data):
    def fetch(name):
        return Template(name, user="root", workdir="/")

    instructions = containerfile.parse(data.decode(errors="replace"), "File")
    Interpreter({}, fetch, lambda stage: stage.base).last_stage(instructions)


_PARAMETERS = {"sandbox": "sb1", "command": b"true", "env": {"A": "b"}, "allow": ["a"], "timeout_s": 1.5}
_CONTEXT = b"\x0a\x0e\x20\x09\x42\x05/home\x4a\x03cat"
_CONTAINERFILE = b"""# escape=\\
ARG BASE=base
FROM ${BASE:-x} AS first
ENV A="b c" D=$A
SHELL ["/bin/sh", "-c"]
RUN --mount=type=cache,target=/c echo \\
  "$A"
RUN <<-'END' cat
\ttext
END
FROM first
COPY --from=first --chown=1:2 --chmod=644 ["a", "/b/"]
WORKDIR sub
USER app
"""
TARGETS = {
    "rpc": Target(
        rpc_frame,
        [msgpack.packb([1, "run_command", _PARAMETERS, None, False, {"call": "a" * 24}])],
        (BadRequest,),
    ),
    "json": Target(json_body, [b'{"a": [1, {"b\\\\": "\\"[[", "c": [[[]]]}], "d": null}'], (BadRequest,)),
    "agent": Target(
        agent_frames,
        [protocol.greeting(EPOCH, [0, 2, {}]) + protocol.frame(EPOCH, [7, "name", 0, "stdout", b"text"])],
        (protocol.ProtocolError,),
    ),
    "tls": Target(tls_hello, [client_hello("a.test")], (UnreadableHello,)),
    "http": Target(
        lambda data: list(HostReader().hosts_in(data)),
        [b"POST http://a/ HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n" * 2],
        (UnreadableRequest,),
    ),
    "dns": Target(dns_query, [dns.message.make_query("a.test", "A", use_edns=0, id=1).to_wire()]),
    "sentry": Target(
        lambda packet: sentry.SentryReader(None).parse(packet),
        [
            b"\x08\x00\x07\x00\0\0\0\0" + _CONTEXT + b"\x12\x02\x10\x0d\x32\x0b/etc/shadow",
            b"\x08\x00\x0a\x00\0\0\0\0" + _CONTEXT + b"\x32\x08\x02\0\0\x50\x7f\0\0\x01",
            b"\x08\x00\x06\x00\0\0\0\0\x0a\x02\x20\x09\x20\x38\x28\x11",
        ],
        watch._MALFORMED,
    ),
    "audit": Target(
        linux_audit.parse,
        [b'syscall=257 a0=ffffff9c pid=9 comm=6120\tcwd="/home"\titem=0 name="a" nametype=NORMAL'],
        watch._MALFORMED,
    ),
    "containerfile": Target(container_file, [_CONTAINERFILE], (BadRequest,)),
}
