"""Real MCP clients. Open them inside the test: they must close in the task that opened them."""

import re
from contextlib import asynccontextmanager

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from tests.support.daemon import VMPOOL
from vmpool.deadlines import SCALE


def over_stdio(daemon, mode="auto", token="", options=()):
    env = daemon.env | {"VMPOOL_TOKEN": token}
    server = StdioServerParameters(command=VMPOOL[0], args=[*VMPOOL[1:], "mcp", *map(str, options)], env=env)
    return Client(server, mode=mode)


def http_url(daemon):
    return daemon.http("/mcp")


@asynccontextmanager
async def over_http(daemon, token, mode="auto"):
    headers = {"Authorization": f"Bearer {token}"}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=120 * SCALE, trust_env=False) as http,
        Client(streamable_http_client(http_url(daemon), http_client=http), mode=mode) as client,
    ):
        yield client


def _news_left_out(result):
    """Drops the remark with which a client's own sandbox begins."""
    return [text for text in texts(result) if not text.startswith("[This is a new sandbox")]


def texts(result):
    return [block.text for block in result.content if block.type == "text"]


async def ask(client, tool, **arguments):
    """Gives the text blocks of a call that must succeed."""
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, texts(result)
    return _news_left_out(result)


def found(name, blocks):
    return re.search(rf"{name}=([\w.]*\w)", " ".join(blocks))[1]


async def run_to_the_end(client, tool, **arguments):
    """Gives all that a model sees of some work, which it follows if it becomes a job."""
    seen = []
    while True:
        result = await client.call_tool(tool, arguments)
        assert not result.is_error, texts(result)
        blocks = _news_left_out(result)
        seen += [*("<image>" for block in result.content if block.type == "image"), *blocks]
        if "still running" not in " ".join(blocks).lower():
            return "\n".join(seen)
        tool, arguments = "job", {"job_id": found("job_id", seen), "wait_s": 45 * SCALE}


async def refusal(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error, texts(result)
    return " ".join(texts(result))
