"""Terminal output is reduced to what a person would see."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guest_agent.screen import Screen, as_seen


@pytest.mark.parametrize(
    ("written", "seen"),
    [
        ("a\r\nb\n\n\tc", "a\nb\n\n\tc"),
        ("10%\r20%\r", "20%"),
        ("a long frame\rshort\nnext", "short\nnext"),
        ("\x1b[1;31mred\x1b[m\x1b(B\x07", "red"),
        ("\x1b]8;;http://example.com\x1b\\link\x1b]8;;\x1b\\", "link"),
        ("wait é\b|\b/\x1b[1D-", "wait -"),
        ("a\nb\nc\n\x1b[2A\x1b[Jd\n", "a\nd\n"),
        ("one\n\rinner\x1b[A\rtwo\n\n", "two\ninner\n"),
        ("kept\x1b[K\n\x1b[?25l\x1b[2J\x1b[99A", "kept\n"),
        ("\x1b]never ended\nrest", "never ended\nrest"),
    ],
)
def test_what_is_seen(written, seen):
    assert as_seen(written.encode()) == seen.encode()


PIECES = [
    b"ab",
    b"\n",
    b"\r",
    b"\r\n",
    b"\b",
    b"\x1b[2K",
    b"\x1b[A",
    b"\x1b[31m",
    b"\x1b]0;t\x07",
    "é".encode(),
]


@given(st.lists(st.sampled_from(PIECES), max_size=30).map(b"".join), st.integers(1, 7))
def test_it_does_not_depend_on_where_the_reads_end(data, step):
    screen = Screen()
    seen = b"".join(screen.feed(data[start : start + step]) for start in range(0, len(data), step))
    assert seen + screen.flush() == as_seen(data)
    assert not set(as_seen(data)) & set(b"\x1b\r\b")


def test_plain_text_passes_whole_and_little_is_held_back():
    screen, text = Screen(), b"line\n" * 10_000 + b"x" * 100_000
    seen = b"".join(screen.feed(text[start : start + 4096]) for start in range(0, len(text), 4096))
    rest = screen.flush()
    assert (seen + rest, len(rest) < 70_000) == (text, True)
