"""Waits for room, since a framework may start more samples than the host or a quota can hold at once."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from vmpool import AtCapacity

T = TypeVar("T")

_WAIT_S = 600


async def when_there_is_room(call: Callable[[], Awaitable[T]]) -> T:
    """Makes a call again for as long as it is refused for lack of room, up to ten minutes."""
    gives_up_at = time.monotonic() + _WAIT_S
    while True:
        try:
            return await call()
        except AtCapacity as error:
            if time.monotonic() > gives_up_at:
                raise
            await asyncio.sleep(error.retry_after_s)
