"""Limits the rate of something that others can cause."""

import time


class TokenBucket:
    """Holds up to `size` tokens, and gains `per_s` each second."""

    def __init__(self, per_s: float, size: float) -> None:
        self._per_s = per_s
        self._size = self._left = size
        self._filled_at = time.monotonic()

    def take(self, count: int = 1) -> bool:
        """Takes tokens if there is at least one, even if that overdraws it, and says whether it did."""
        now = time.monotonic()
        self._left = min(self._size, self._left + (now - self._filled_at) * self._per_s)
        self._filled_at = now
        if self._left < 1:
            return False
        self._left -= count
        return True
