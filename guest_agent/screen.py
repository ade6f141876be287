"""Reduces output that was written for a terminal to the text that a person would see there, for both ends."""

import re

_ROWS = 50
"""How far up a program can move to redraw a line."""
_MAX_LINE_BYTES = 1 << 16
_MAX_ESCAPE_BYTES = 2048
_CONTROLS = rb"\x07\x08\x0e\x0f\r\x1b"
_HAS_CONTROL = re.compile(rb"[%s]" % _CONTROLS)
_TOKEN = re.compile(
    rb"(?P<text>[^%s\n]+)" % _CONTROLS
    + rb"|\x1b\[(?P<count>[0-9]{0,4})[0-?]*[ -/]*(?P<command>[@-~])"
    + rb"|\x1b[]P][^\x07\x1b\n]*(?:\x07|\x1b\\)"
    + rb"|\x1b[ -/]*[0-~]"
    + rb"|[%s\n]" % _CONTROLS
)
_UNFINISHED_ESCAPE = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*|[]P][^\x07\x1b\n]*\x1b?|[ -/]*)\Z")


class Screen:
    """Drops colours, and keeps only the last state of a line that is redrawn, as by a progress bar."""

    def __init__(self) -> None:
        self._lines = [bytearray()]
        self._row = 0
        self._is_at_line_start = False
        """Whether the next text replaces the current line."""
        self._unfinished = b""

    def feed(self, data: bytes) -> bytes:
        """Takes the next output, and returns the text that can no longer change."""
        data, self._unfinished = (self._unfinished + data).replace(b"\r\n", b"\n"), b""
        if escape := _UNFINISHED_ESCAPE.search(data, max(0, len(data) - _MAX_ESCAPE_BYTES)):
            data, self._unfinished = data[: escape.start()], escape[0]
        if self._is_at_line_start or self._row < len(self._lines) - 1 or _HAS_CONTROL.search(data):
            for token in _TOKEN.finditer(data):
                self._apply(token)
        else:
            first, *others = data.rsplit(b"\n", _ROWS)
            self._lines[-1] += first
            self._lines += map(bytearray, others)
            self._row = len(self._lines) - 1
        if len(self._lines[self._row]) > _MAX_LINE_BYTES:
            return self.flush()
        count = max(0, len(self._lines) - _ROWS)
        settled, self._lines = self._lines[:count], self._lines[count:]
        self._row = max(0, self._row - count)
        return b"\n".join([*settled, b""])

    def flush(self) -> bytes:
        """Returns the rest of the text, and goes on with an empty screen."""
        text = b"\n".join(self._lines)
        self._lines, self._row = [bytearray()], 0
        return text

    def _apply(self, token: re.Match[bytes]) -> None:
        line = self._lines[self._row]
        if token["text"]:
            if self._is_at_line_start:
                line.clear()
            line += token["text"]
            self._is_at_line_start = False
        elif token["command"]:
            self._run(token["command"], int(token["count"] or 0))
        elif token[0] == b"\n":
            if self._row == len(self._lines) - 1:
                self._lines.append(bytearray())
            self._move_to(self._row + 1)
        elif token[0] == b"\r":
            self._is_at_line_start = True
        elif token[0] == b"\b":
            self._step_back(1)

    def _run(self, command: bytes, count: int) -> None:
        if command in b"AF":
            self._move_to(self._row - max(count, 1))
        elif command in b"BE":
            self._move_to(self._row + max(count, 1))
        elif command == b"D":
            self._step_back(max(count, 1))
        elif command == b"G" and count <= 1:
            self._is_at_line_start = True
        elif command == b"K" and (count or self._is_at_line_start):
            self._lines[self._row].clear()
        elif command == b"J" and not count:
            del self._lines[self._row + 1 :]
            self._run(b"K", 0)

    def _move_to(self, row: int) -> None:
        self._row = min(max(row, 0), len(self._lines) - 1)
        self._is_at_line_start = bool(self._lines[self._row])

    def _step_back(self, count: int) -> None:
        line = self._lines[self._row]
        while count and line:
            if line.pop() & 0xC0 != 0x80:
                count -= 1


def as_seen(data: bytes) -> bytes:
    """Reduces a whole text."""
    screen = Screen()
    return screen.feed(data) + screen.flush()
