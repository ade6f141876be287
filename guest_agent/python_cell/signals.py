"""Keeps the signal handlers and the alarm that a cell left from ending the interpreter between cells."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from signal import NSIG, SIGALRM
from typing import Any

Handler = Callable[[int, Any], object]


def _handlers() -> list[Any]:
    # The module `signal` takes a hundred times as long.
    return list(map(_signal.getsignal, range(1, NSIG)))


class LeftHandlers:
    """Wraps the handlers that a cell left, for as long as no cell runs."""

    def __init__(self, own: dict[int, Handler], on_alarm: Handler) -> None:
        """Installs the interpreter's `own` handlers, which a cell replaces only while it runs.

        `on_alarm` stands in for the default action of an alarm, which would end the interpreter.
        """
        self._own = own
        self._on_alarm = on_alarm
        self._wrapped: dict[int, Handler] = {}
        self._harmless: list[Any] = []
        self.disarm()

    @property
    def has_any(self) -> bool:
        """Tells whether a cell left a handler, whose code can then run between cells."""
        return bool(self._wrapped)

    @property
    def awaits_an_alarm(self) -> bool:
        return SIGALRM in self._wrapped

    def disarm(self) -> None:
        """Ends a cell. From now on a handler's exception is only printed."""
        if (handlers := _handlers()) == self._harmless:
            return
        for number, handler in enumerate(handlers, 1):
            if number in self._own:
                _signal.signal(number, self._own[number])
            elif number == SIGALRM and handler == _signal.SIG_DFL:
                _signal.signal(number, self._on_alarm)
            elif callable(handler) and handler is not self._on_alarm and number not in self._wrapped:
                self._wrapped[number] = handler
                _signal.signal(number, partial(_call_and_report, handler))
        self._harmless = _handlers()

    def rearm(self) -> None:
        """Begins a cell, which gets the handlers as they were left."""
        while self._wrapped:
            _signal.signal(*self._wrapped.popitem())


def _call_and_report(handler: Handler, number: int, frame: object) -> None:
    try:
        handler(number, frame)
    except BaseException as error:
        with suppress(Exception):
            print(f"The handler of signal {number} raised {error!r} while no cell ran.", file=sys.stderr)
