"""Keeps the start and the end of a stream of any length, for both ends."""


def whole_characters(data: bytes | bytearray) -> int:
    """Returns the length of `data` without a last UTF-8 character that is still incomplete."""
    for back in range(1, min(3, len(data)) + 1):
        byte = data[-back]
        if byte < 0x80:
            break
        if byte >= 0xC0:
            if byte < 0xE0:
                needed = 2
            elif byte < 0xF0:
                needed = 3
            else:
                needed = 4
            return len(data) - back if back < needed else len(data)
    return len(data)


def continuation_bytes(data: bytes | bytearray) -> int:
    """Counts the bytes at the start of `data` that are the rest of a character that was cut."""
    count = 0
    while count < min(3, len(data)) and data[count] & 0xC0 == 0x80:
        count += 1
    return count


class Excerpt:
    """Holds at most `limit` bytes: all of a short stream, and both halves' worth of a long one."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.head = bytearray()
        self.tail = bytearray()
        self.dropped = 0

    def __len__(self) -> int:
        return len(self.head) + len(self.tail)

    def add(self, data: bytes | int) -> None:
        """Takes the next bytes, or the count of bytes that were left out before they got here."""
        if isinstance(data, int):
            self.dropped += data + len(self.tail)
            self.tail.clear()
            return
        room = 0 if self.dropped else max(0, self.limit // 2 - len(self.head))
        self.head += data[:room]
        self.tail += data[room:]
        if (excess := len(self) - self.limit) > 0:
            del self.tail[:excess]
            self.dropped += excess

    def parts(self) -> list[bytes | bytearray]:
        """Returns what was kept, at the stream's end. The cut splits no character, and counts the rest."""
        if not self.dropped:
            return [self.head, self.tail]
        before = len(self)
        del self.head[whole_characters(self.head) :], self.tail[: continuation_bytes(self.tail)]
        self.dropped += before - len(self)
        return [self.head, b"\n[... %d bytes cut ...]\n" % self.dropped, self.tail]

    def text(self) -> str:
        """Decodes what `parts` gives."""
        return b"".join(self.parts()).decode(errors="replace")
