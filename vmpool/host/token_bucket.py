"""Holds something that others can cause to a rate."""

import time


class TokenBucket:
    def __init__(self, per_s: float, size: float) -> None:
        self._per_s = per_s
        self._size = self._left = size
        self._filled_at = time.monotonic()

    def take(self, count: int = 1) -> bool:
        """Takes them even if that overdraws it, and says whether there were any."""
        now = time.monotonic()
        self._left = min(self._size, self._left + (now - self._filled_at) * self._per_s)
        self._filled_at = now
        if self._left < 1:
            return False
        self._left -= count
        return True
