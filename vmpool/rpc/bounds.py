"""Checks a request's size, depth and number of values as its bytes arrive, before anything is built of it."""

from vmpool import limits
from vmpool.errors import BadRequest
from vmpool.text import printable, size

_PARAMETERS_DEPTH = 3
"""In the frame, the request and its map of parameters."""
_INPUTS = (b"stdin", b"data")
_MAX_NAME_BYTES = 31
_MAX_BYTES_BESIDES_INPUT = limits.MAX_CODE_BYTES + (1 << 20)

# By msgpack's first byte: the width of the length that follows, or else that of the whole value.
_TEXTS = {0xC4: 1, 0xC5: 2, 0xC6: 4, 0xD9: 1, 0xDA: 2, 0xDB: 4}
_CONTAINERS = {0xDC: 2, 0xDD: 4, 0xDE: 2, 0xDF: 4}
_NUMBERS = {0xCA: 4, 0xCB: 8, 0xCC: 1, 0xCD: 2, 0xCE: 4, 0xCF: 8, 0xD0: 1, 0xD1: 2, 0xD2: 4, 0xD3: 8}
_WIDTHS = _TEXTS | _CONTAINERS | _NUMBERS
_EXTENSIONS = bytes([*range(0xC7, 0xCA), *range(0xD4, 0xD9)])
_OPENINGS = bytes([*range(0x80, 0xA0), *_CONTAINERS])


def malformed() -> BadRequest:
    """Returns the error for bytes that are no request."""
    return BadRequest("The request is malformed, or from a newer client. Upgrade the daemon if so.")


def too_large() -> BadRequest:
    """Returns the error for a request that is larger than all its parts may be."""
    return BadRequest(
        f"The request is too large: the limits are {size(limits.MAX_CODE_BYTES)} of code and "
        f"{size(limits.MAX_STDIN_BYTES)} of input. Put large data in a file."
    )


def needs_no_check(frames: bytes | bytearray) -> bool:
    """Says whether whole frames are too small and flat to be past a limit, as most requests are."""
    count = len(frames)
    return (
        count <= limits.MAX_VALUES
        and count - len(frames.translate(None, _OPENINGS)) <= limits.MAX_DEPTH
        and count == len(frames.translate(None, _EXTENSIONS))
    )


class FrameCheck:
    """Follows one frame of msgpack. It reads only each value's header, and skips texts by their length."""

    def __init__(self, body_bytes: int) -> None:
        if body_bytes > limits.MAX_REQUEST_BYTES:
            # Text from another protocol reads as a length of this order.
            raise malformed() if body_bytes >= 1 << 30 else too_large()
        self._at, self._end = 4, 4 + body_bytes
        self._left = [1]
        """For each container that is open, the number of values to come."""
        self._values = self._text_bytes = 0
        self._parameter = b""

    def advance(self, frame: bytes | bytearray) -> None:
        """Checks what has been added to the frame since the last call. Raises BadRequest."""
        available = min(len(frame), self._end)
        while self._left and self._at < available:
            first = frame[self._at]
            start = self._at + 1 + _WIDTHS.get(first, 0)
            is_name = len(self._left) == _PARAMETERS_DEPTH and self._left[-1] % 2 == 0
            if start + _MAX_NAME_BYTES * is_name > available < self._end or start > available:
                return
            length = int.from_bytes(frame[self._at + 1 : start], "big")
            self._left[-1] -= 1
            self._at = start
            if first in _TEXTS or 0xA0 <= first <= 0xBF:
                self._skip_text(length if first in _TEXTS else first & 0x1F)
                if is_name:
                    self._parameter = bytes(frame[start : min(self._at, start + _MAX_NAME_BYTES)])
            elif first in _CONTAINERS or 0x80 <= first <= 0x9F:
                is_map = first >= 0xDE or first < 0x90
                self._open((length if first in _CONTAINERS else first & 0x0F) * (2 if is_map else 1))
            elif first in _EXTENSIONS:
                raise malformed()
            while self._left and not self._left[-1]:
                self._left.pop()
        if self._at > self._end or (not self._left and self._at < self._end):
            raise malformed()

    def _skip_text(self, length: int) -> None:
        depth = len(self._left)
        is_a_file = depth > _PARAMETERS_DEPTH and self._parameter == b"files"
        is_input = is_a_file or (depth == _PARAMETERS_DEPTH and self._parameter in _INPUTS)
        if length > (most := limits.MAX_STDIN_BYTES if is_input else limits.MAX_CODE_BYTES):
            raise self._bad(f"it is larger than the limit of {size(most)}; put large data in a file")
        self._at += length
        self._text_bytes += 0 if is_input else length
        if self._text_bytes > _MAX_BYTES_BESIDES_INPUT:
            raise too_large()

    def _open(self, count: int) -> None:
        self._values += count
        if self._values > limits.MAX_VALUES:
            raise self._bad(f"a request may hold at most {limits.MAX_VALUES:,} names and values")
        if len(self._left) > limits.MAX_DEPTH:
            raise self._bad(f"a request may be nested at most {limits.MAX_DEPTH} deep")
        self._left.append(count)

    def _bad(self, problem: str) -> BadRequest:
        name = self._parameter if len(self._left) >= _PARAMETERS_DEPTH else b""
        return BadRequest(f"Bad {printable(name) or 'request'}: {problem}.")
