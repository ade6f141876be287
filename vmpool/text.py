"""Turns bytes and names from a guest into text that is safe where it is shown."""


def decoded(data: bytes) -> str:
    """Decodes UTF-8, and replaces what is not valid."""
    return data.decode(errors="replace")


def decode_file(raw: bytes) -> str:
    """Decodes a text file however an editor saved it, and makes its line ends plain.

    It is UTF-8 unless a byte order mark says UTF-16. Raises UnicodeDecodeError otherwise.
    """
    # Most clients never read a file, and should not wait for this import.
    import webencodings

    text: str = webencodings.decode(raw, webencodings.UTF8, errors="strict")[0]
    return text.replace("\r\n", "\n").replace("\r", "\n")


def printable(text: str | bytes, limit: int = 1000) -> str:
    """Gives one line with no control characters, so that a terminal or a log shows it as it is."""
    if isinstance(text, bytes):
        text = text[: 4 * limit + 1].decode(errors="backslashreplace")
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:limit])
    return shown + "..." if len(text) > limit else shown


def size(count: int) -> str:
    """Words a count of bytes, as in `1.5 MiB`."""
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= scale:
            return f"{count / scale:.1f}".removesuffix(".0") + f" {unit}"
    return f"{count} bytes"


def check_name(name: str) -> str:
    """Returns the name of a pool, a template or the like, or raises ValueError if it is not valid."""
    if not (0 < len(name) <= 64 and name.isascii() and all(c.isalnum() or c in "-_." for c in name)):
        raise ValueError("use 1 to 64 letters, digits, hyphens, underscores and dots")
    return name
