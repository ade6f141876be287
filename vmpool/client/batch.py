"""Runs a batch's programs side by side, and hands their results out in the order of the programs."""

import asyncio
import queue
import sys
import threading
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from vmpool.client.batch_runner import BatchOptions, BatchRunner, Transport
from vmpool.client.results import ProgramResult
from vmpool.errors import BadRequest

T = TypeVar("T")
Programs = Iterable[object] | AsyncIterable[object]

_MAX_AHEAD = 1000
_MAX_AHEAD_CHARACTERS = 64 << 20
"""These two bound the results that wait behind a slow program."""
_END = object()


class _Reader:
    """Reads an iterable in a thread, since its next item may be long in coming, or depend on a result."""

    def __init__(self, entries: Iterator[object]) -> None:
        self._entries = entries
        self._wanted: queue.SimpleQueue[Future[object] | None] = queue.SimpleQueue()
        # Not an executor's, which would keep the process alive for as long as the iterable blocks.
        threading.Thread(target=self._serve, name="vmpool-batch-reader", daemon=True).start()

    async def next(self) -> object:
        self._wanted.put(entry := Future[object]())
        return await asyncio.wrap_future(entry)

    def close(self) -> None:
        self._wanted.put(None)

    def _serve(self) -> None:
        while (entry := self._wanted.get()) and entry.set_running_or_notify_cancel():
            try:
                entry.set_result(next(self._entries, _END))
            except BaseException as error:
                entry.set_exception(error)


class Batch:
    """Holds the programs that have been read and whose results have not been taken."""

    def __init__(self, connect: Callable[[], Transport], programs: Programs, options: BatchOptions) -> None:
        options.check()
        if isinstance(programs, str | bytes) or not isinstance(programs, Iterable | AsyncIterable):
            raise BadRequest("Bad programs: give a list or another iterable of them, also for a single one.")
        self._programs = programs
        self._runner = BatchRunner(connect, options)
        self._pending: deque[asyncio.Task[ProgramResult]] = deque()
        self._feeder: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()
        self._running = self._held_characters = 0
        self._is_awaited = False

    async def next(self) -> ProgramResult | None:
        """Returns the next result, or None at the end. An error of the iterable's comes after its results."""
        if not self._feeder:
            self._feeder = asyncio.create_task(self._feed())
            self._feeder.add_done_callback(lambda _: self._note_change())
        self._is_awaited = True
        self._note_change()
        while not (self._pending[0].done() if self._pending else self._feeder.done()):
            await self._changed.wait()
        self._is_awaited = False
        if not self._pending:
            return self._feeder.result()
        result = self._pending.popleft().result()
        self._held_characters -= len(result.stdout) + len(result.stderr)
        self._note_change()
        return result

    async def close(self) -> None:
        """Stops the programs that still run, and ends the batch's sandboxes."""
        tasks = [*self._pending, *filter(None, [self._feeder])]
        for task in tasks:
            task.cancel()
        try:
            await asyncio.gather(*tasks, return_exceptions=True)
        finally:
            await self._runner.close()

    def _note_change(self) -> None:
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()

    def _wants_more(self, concurrency: int) -> bool:
        """Tells whether to start another program. A caller who takes no results soon holds the batch up."""
        if self._running >= concurrency or self._held_characters > _MAX_AHEAD_CHARACTERS:
            return False
        is_held_up = self._is_awaited and not (self._pending and self._pending[0].done())
        return len(self._pending) < 2 * concurrency + (_MAX_AHEAD if is_held_up else 0)

    async def _feed(self) -> None:
        concurrency = await self._runner.plan()
        if isinstance(self._programs, AsyncIterable):
            entries = aiter(self._programs)
            await self._start_each(lambda: anext(entries, _END), concurrency)
            return
        reader = _Reader(iter(self._programs))
        try:
            await self._start_each(reader.next, concurrency)
        finally:
            reader.close()

    async def _start_each(self, read: Callable[[], Awaitable[object]], concurrency: int) -> None:
        while (entry := await read()) is not _END:
            # Read one ahead, so that a free sandbox never waits for the iterable.
            while not self._wants_more(concurrency):
                await self._changed.wait()
            self._running += 1
            self._pending.append(task := asyncio.create_task(self._run(entry)))
            task.add_done_callback(lambda _: self._note_change())

    async def _run(self, entry: object) -> ProgramResult:
        try:
            result = await self._runner.run(entry)
        finally:
            self._running -= 1
        self._held_characters += len(result.stdout) + len(result.stderr)
        return result


async def results_of(batch: Batch) -> AsyncIterator[ProgramResult]:
    """Yields a batch's results, and closes it."""
    try:
        while result := await batch.next():
            yield result
    finally:
        await batch.close()


def blocking_results_of(batch: Batch) -> Iterator[ProgramResult]:
    """Does as `results_of` does, with a loop in a thread, so that programs go on while the caller works."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="vmpool-batch", daemon=True)

    def complete(step: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(step, loop)
        try:
            return future.result()
        finally:
            future.cancel()

    thread.start()
    try:
        while result := complete(batch.next()):
            yield result
    finally:
        # After a fork, and as Python exits, the thread runs no more.
        if thread.is_alive() and not sys.is_finalizing():
            complete(batch.close())
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()
