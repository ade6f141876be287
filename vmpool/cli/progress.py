"""Shows how a build goes: one line that changes on a terminal, and a line now and then in a log."""

import shutil
import sys
import time

from vmpool.text import printable

_TERMINAL_EVERY_S, _LOG_EVERY_S = 0.1, 15.0
_CLEAR_LINE = "\r\x1b[K"


class ProgressLines:
    """Implements `Progress` on stderr."""

    def __init__(self) -> None:
        self._on_terminal = sys.stderr.isatty()
        self._step_began = self._shown_at = time.monotonic()

    def say(self, line: str) -> None:
        self._step_began = self._shown_at = time.monotonic()
        print(f"{_CLEAR_LINE if self._on_terminal else ''}{line}", file=sys.stderr, flush=True)

    def tick(self, detail: str) -> None:
        now = time.monotonic()
        if now - self._shown_at >= (_TERMINAL_EVERY_S if self._on_terminal else _LOG_EVERY_S):
            self._shown_at = now
            line = f"  {now - self._step_began:3.0f} s  {detail}"[: shutil.get_terminal_size().columns - 1]
            sys.stderr.write(_CLEAR_LINE + line if self._on_terminal else f"{line}\n")
            sys.stderr.flush()

    def output(self, stream: str, data: bytes) -> None:
        """Reports the last line that a build's step printed."""
        self.tick(printable(data.strip().rpartition(b"\n")[2], 200))
