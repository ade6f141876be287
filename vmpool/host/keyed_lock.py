"""Provides a lock for each key, which exists only while somebody holds it or waits for it."""

import asyncio
from weakref import WeakValueDictionary


class KeyedLock:
    """Serialises work that has the same key: `async with locks[key]`."""

    def __init__(self) -> None:
        self._locks: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()

    def __getitem__(self, key: object) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())
