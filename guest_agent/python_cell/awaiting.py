"""Runs top-level `await`. The loop runs only during such a cell, so `asyncio.run` works in the others."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

_loop = asyncio.new_event_loop()
_plain_run = asyncio.run


def _run_beside(main: Coroutine[Any, Any, Any], **options: Any) -> Any:
    """Replaces `asyncio.run` in a cell that also awaits, where a loop is already running."""
    if asyncio._get_running_loop() is not _loop:
        return _plain_run(main, **options)
    started: list[asyncio.Task[Any] | None] = []

    async def tracked() -> Any:
        started.append(asyncio.current_task())
        return await main

    executor = ThreadPoolExecutor(1)
    try:
        return executor.submit(lambda: _plain_run(tracked(), **options)).result()
    except KeyboardInterrupt:
        for task in filter(None, started):
            task.get_loop().call_soon_threadsafe(task.cancel)
        raise
    finally:
        executor.shutdown(wait=False)


def complete(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Runs a cell's coroutine to its end. An interrupt cancels the tasks that it started."""
    global _loop
    if _loop.is_closed():
        _loop = asyncio.new_event_loop()
    asyncio.set_event_loop(_loop)
    earlier = asyncio.all_tasks(_loop)
    task = _loop.create_task(coroutine)
    asyncio.run = _run_beside
    try:
        return _loop.run_until_complete(task)
    except KeyboardInterrupt:
        # Left alone, the cell's tasks would wake up in the next cell that awaits.
        unfinished = asyncio.all_tasks(_loop) - earlier
        for other in unfinished:
            other.cancel()
        with suppress(Exception):
            _loop.run_until_complete(asyncio.gather(*unfinished, return_exceptions=True))
        raise
    finally:
        asyncio.run = _plain_run
