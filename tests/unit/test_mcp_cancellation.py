"""A cancelled MCP call over HTTP whose work cannot end at once."""

import asyncio
from types import SimpleNamespace

import anyio

from vmpool.client.call import raw
from vmpool.fronts.mcp import http
from vmpool.host.tasks import uncancellable


async def test_it_is_cancelled_once_and_its_caller_does_not_wait(monkeypatch):
    may_end, tasks = asyncio.Event(), []

    async def call(*_):
        tasks.append(asyncio.current_task())
        await uncancellable(may_end.wait())

    async def as_the_sdk_does():
        with anyio.move_on_after(0.01):
            await http._HttpBackend(SimpleNamespace(call=call)).send(raw("pause"))

    monkeypatch.setattr(http, "_claims", lambda: {"caller": None, "is_local": True, "bytes": 0})
    serving = asyncio.create_task(as_the_sdk_does())
    await asyncio.wait([serving], timeout=5)
    outcome = serving.done(), tasks[0].cancelling()
    may_end.set()
    await asyncio.wait([serving, *tasks])
    assert outcome == (True, 1)
