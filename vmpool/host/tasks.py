"""Runs work that must not be left half done: threads, clean-ups, and background tasks with an owner."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from vmpool.errors import VmpoolError

T = TypeVar("T")
log = logging.getLogger(__name__)


async def uncancellable(work: Awaitable[T]) -> T:
    """Waits for `work` through any cancellation, and only then passes the cancellation on."""
    future = asyncio.ensure_future(work)
    cancelled = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        if not future.cancelled():
            future.exception()
        raise cancelled
    return future.result()


@contextmanager
def minding_cancellation() -> Iterator[None]:
    """Raises a cancellation that a library swallowed, or turned into another error."""
    task = asyncio.current_task()
    assert task
    before = task.cancelling()
    try:
        yield
    except Exception:
        if task.cancelling() <= before:
            raise
    if task.cancelling() > before:
        raise asyncio.CancelledError


@contextmanager
def logging_failure() -> Iterator[None]:
    """Logs an expected failure of a step that the caller can do without, and goes on."""
    try:
        yield
    except (OSError, VmpoolError) as error:
        log.error("%s", error)


def start_thread(function: Callable[[], T]) -> asyncio.Future[T]:
    """Runs `function` on a thread that ends with it, so it may enter namespaces and never leave them."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="vmpool-worker").start()
    return asyncio.wrap_future(outcome)


async def in_thread(function: Callable[[], T]) -> T:
    """Runs `function` on a thread of its own.

    A cancelled caller waits for the thread, so that its clean-up sees all that the thread made.
    """
    return await uncancellable(start_thread(function))


async def until(condition: Callable[[], bool], every_s: float = 0.005) -> None:
    """Polls until a condition holds. It serves the daemon's rare waits for many things at once."""
    while not condition():
        await asyncio.sleep(every_s)


async def wait_at_most(seconds: float, work: Awaitable[object]) -> None:
    """Waits for `work`, and cancels it without an error when the time is up."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await work


class Tasks:
    """Owns background tasks, so that none is lost or fails unnoticed."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._tasks)

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Starts a task, whose failure is logged."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._done)
        return task

    def cancel(self) -> None:
        """Cancels every task, without waiting."""
        for task in self._tasks:
            task.cancel()

    async def wait(self) -> None:
        """Waits until no task is left, including those that start meanwhile."""
        while self._tasks:
            await asyncio.wait(self._tasks)

    def _done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("A background task failed", exc_info=error)
