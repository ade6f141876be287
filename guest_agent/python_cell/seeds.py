"""Gives a new clone or fork its own random numbers, in the generators that its user did not seed."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from guest_agent.python_cell.generators import UnseededGenerators

_MODULES = ("random", "numpy.random")


class Seeds:
    """Tracks which global generators the user has seeded, and reseeds the others."""

    def __init__(self) -> None:
        self._reseeders: dict[str, Callable[[], None]] = {}
        self._chosen: set[str] = set()
        self._objects = UnseededGenerators()
        for name in _MODULES:
            if name in sys.modules:
                self._watch(sys.modules[name])

    def adapters(self) -> dict[str, Callable[[Any], None]]:
        """Returns what watches each generator's module once it is imported. A new import seeds itself."""
        return dict.fromkeys(_MODULES, self._watch)

    def forget_choices(self) -> None:
        """Treats every generator as not seeded by the user."""
        self._chosen.clear()

    def renew(self) -> None:
        """Reseeds OpenSSL, and the generators that the user did not seed."""
        for name, reseed in self._reseeders.items():
            if name not in self._chosen:
                reseed()
        self._objects.renew()
        # OpenSSL has a generator of its own, and two forks must not draw the same keys.
        if add := getattr(sys.modules.get("_ssl"), "RAND_add", None):
            add(os.urandom(48), 48)

    def _watch(self, module: Any) -> None:
        name, plain = module.__name__, module.seed
        if name == "random":
            self._objects.watch_random(module)
        else:
            self._objects.watch_numpy(module)

        @functools.wraps(plain)
        def seed(*arguments: Any, **options: Any) -> Any:
            given = arguments[0] if arguments else options.get("a", options.get("seed"))
            if given is None:
                self._chosen.discard(name)
            else:
                self._chosen.add(name)
            return plain(*arguments, **options)

        # So that pickle finds it by name.
        seed.__module__, seed.__qualname__ = name, "seed"
        self._reseeders[name], module.seed = plain, seed
