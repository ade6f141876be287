"""Reseeds the generators that were made without a seed, such as `random.Random()` and `default_rng()`."""

from __future__ import annotations

import functools
import gc
import sys
from contextlib import suppress
from typing import Any
from weakref import WeakSet


class _Drawn(int):
    """Marks entropy that numpy drew itself. A pickle has a plain number, so a loaded generator is kept."""

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


class UnseededGenerators:
    """Notes which generators took their seed from the kernel, and gives those a new one."""

    def __init__(self) -> None:
        self._of_random: WeakSet[Any] = WeakSet()
        self._numpy_has_drawn = False

    def watch_random(self, random: Any) -> None:
        """Follows the instances of `random.Random`."""
        plain_seed, plain_setstate = random.Random.seed, random.Random.setstate

        @functools.wraps(plain_seed)
        def seed(generator: Any, a: Any = None, version: int = 2) -> None:
            plain_seed(generator, a, version)
            # A subclass may be unhashable.
            with suppress(TypeError):
                (self._of_random.add if a is None else self._of_random.discard)(generator)

        @functools.wraps(plain_setstate)
        def setstate(generator: Any, state: Any) -> None:
            plain_setstate(generator, state)
            with suppress(TypeError):
                self._of_random.discard(generator)

        random.Random.seed, random.Random.setstate = seed, setstate

    def watch_numpy(self, numpy_random: Any) -> None:
        """Marks the entropy that numpy draws for a generator without a seed."""
        if not (plain := getattr(getattr(numpy_random, "bit_generator", None), "randbits", None)):
            return

        def randbits(count: int) -> int:
            # A copy or a loaded pickle begins without a seed too, and is then given its state.
            if sys._getframe(1).f_globals.get("__name__") in ("numpy.random._pickle", "copy", "pickle"):
                return int(plain(count))
            self._numpy_has_drawn = True
            return _Drawn(plain(count))

        numpy_random.bit_generator.randbits = randbits

    def renew(self) -> None:
        """Reseeds each of them from the kernel."""
        for generator in list(self._of_random):
            sys.modules["random"].Random.seed(generator)
        if self._numpy_has_drawn:
            # numpy's generators take no weak references.
            base = sys.modules["numpy.random"].BitGenerator
            for found in gc.get_objects():
                if issubclass(type(found), base) and isinstance(
                    getattr(found._seed_seq, "entropy", None), _Drawn
                ):
                    # The type of another library may need arguments.
                    with suppress(Exception):
                        found.state = type(found)().state
