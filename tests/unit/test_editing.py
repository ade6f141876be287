"""An edit changes its text and nothing else, in files as people save them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vmpool.fronts.mcp.backend import Declined
from vmpool.fronts.mcp.editing import edit


def edited(data, old, new, everywhere=False):
    return edit(data, old, new, everywhere, 1000)[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("models_end", ["\n", "\r\n"])
def test_line_ends_and_the_encoding_stay(encoding, end, models_end):
    def saved(text):
        return text.replace("\n", end).encode(encoding)

    assert edited(saved("café\na\nb"), f"a{models_end}b", f"x{models_end}y\nz") == saved("café\nx\ny\nz")


def test_each_line_keeps_its_own_end_in_a_mixed_file():
    assert edited(b"a\nb\r\nc\nd\r\n", "b\nc", "x\ny") == b"a\nx\r\ny\nd\r\n"


@pytest.mark.parametrize(
    ("data", "old", "new", "why"),
    [
        (b"a\nb\na", "a", "", "2 times, at lines 1, 3"),
        (b"aaa", "aa", "", "not unique"),
        (b"if x:\n\treturn", "if x:\n    return", "", "differs only in spaces"),
        (b"\ndef f():\n  return 1", "def f():\n  return 2", "", "first line is at line 2"),
        (b"a", "", "b", "is empty"),
        (b"caf\xe9 a", " a", "ü", "not UTF-8"),
        (b"a", "a", "b" * 1001, "too large"),
    ],
)
def test_an_edit_that_cannot_be_made_says_why(data, old, new, why):
    with pytest.raises(Declined, match=why):
        edited(data, old, new)


@given(*[st.text("ab\n", max_size=8)] * 3, st.text("ab\n", min_size=1, max_size=3))
def test_replacing_all_is_what_replace_does(before, after, new, old):
    text = f"{before}{old}{after}\n"
    expected = text.replace(old, new).replace("\n", "\r\n").encode()
    assert edited(text.replace("\n", "\r\n").encode(), old, new, everywhere=True) == expected
