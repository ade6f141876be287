"""The scenarios of the MCP conformance suite that need none of its fixture tools."""

import asyncio
import re
from contextlib import suppress

import pytest

from tests.support.assets import CONFORMANCE

SHARED = [
    "tools-list",
    "resources-list",
    "prompts-list",
    "server-sse-multiple-streams",
    "dns-rebinding-protection",
]
SCENARIOS = [
    *(("legacy", name) for name in ["server-initialize", "ping", *SHARED]),
    *(
        ("current", name)
        for name in ["caching", "http-header-validation", "sep-2164-resource-not-found", *SHARED]
    ),
]


async def token_proxy(address, token):
    """The suite cannot send a token. This adds one, and puts the daemon's port where the proxy's stood."""
    host, port = address.split(":")

    async def pump(reader, writer, change=lambda data: data):
        with suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                writer.write(change(data))
        writer.close()

    def authorise(data):
        data = re.sub(
            rb"(?m)^(\w+ /\S* HTTP/1\.1\r\n)", rb"\1Authorization: Bearer %s\r\n" % token.encode(), data
        )
        return re.sub(rb"(?im)^(origin: http://[\w.]+):%d" % own_port, rb"\1:%s" % port.encode(), data)

    async def relay(reader, writer):
        from_daemon, to_daemon = await asyncio.open_connection(host, port)
        await asyncio.gather(pump(reader, to_daemon, authorise), pump(from_daemon, writer))

    server = await asyncio.start_server(relay, "127.0.0.1", 0)
    own_port = server.sockets[0].getsockname()[1]
    return server, f"http://127.0.0.1:{own_port}/mcp"


async def run_scenario(client, token, directory, suite, scenario):
    server, url = await token_proxy(client.status()["listen"], token)
    script = CONFORMANCE.require() / f"node_modules/{suite}/dist/index.js"
    options = [
        "--url",
        url,
        "--scenario",
        scenario,
        *(["--spec-version", "2026-07-28"] if suite == "current" else []),
    ]
    async with server:
        pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.STDOUT}
        process = await asyncio.create_subprocess_exec(
            "node", str(script), "server", *options, cwd=directory, **pipes
        )
        report = (await process.communicate())[0].decode()
    return process.returncode, re.sub(r"\x1b\[\d+m", "", report)


@pytest.mark.parametrize(("suite", "scenario"), SCENARIOS)
async def test_a_scenario_passes(client, make_token, tmp_path, suite, scenario):
    status, report = await run_scenario(client, make_token(), tmp_path, suite, scenario)
    assert status == 0, report
    assert re.search(r"Passed: ([1-9]\d*)/\1, 0 failed", report), report


async def test_the_stateless_scenario_fails_only_where_it_needs_a_fixture_tool(client, make_token, tmp_path):
    _, report = await run_scenario(client, make_token(), tmp_path, "current", "server-stateless")
    assert re.findall(r"\[sep-2575-(\S+) *\] FAILURE", report) == [
        "server-rejects-undeclared-capability",
        "missing-capability-http-400",
    ]
    assert "Passed: 23/25" in report
