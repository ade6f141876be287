"""Reads scripts as people save them."""

import codecs
import io
import os
import re
from typing import BinaryIO

from vmpool import limits
from vmpool.errors import BadRequest
from vmpool.text import printable, size

_BY_EXTENSION = {
    ".js": "javascript",
    ".mjs": "javascript",
    ".cjs": "javascript",
    ".sh": "bash",
    ".bash": "bash",
}
_CODING_LINE = re.compile(r"\A((?:[ \t\f]*(?:#.*)?\n)??[ \t\f]*#.*?coding[:=][ \t]*)[-\w.]+")


def language_of(name: str) -> str:
    """Returns the language that a file's extension implies, by default Python."""
    return _BY_EXTENSION.get(os.path.splitext(name)[1].lower(), "python")


def read_script(file: BinaryIO, name: str, language: str) -> str:
    """Gives text with no BOM and plain line ends. A coding line is honoured, and then says UTF-8."""
    data = file.read(limits.MAX_CODE_BYTES + 1)
    if len(data) > limits.MAX_CODE_BYTES:
        raise BadRequest(
            f"{printable(name)} is larger than {size(limits.MAX_CODE_BYTES)}, the limit for code."
        )
    try:
        text = data.decode(_encoding(data, language))
    except (UnicodeDecodeError, SyntaxError, LookupError) as error:
        raise BadRequest(
            f"{printable(name)} cannot be read as text ({printable(str(error))}). Save it as UTF-8."
        ) from None
    # A lone CR among LFs may be data in a shell script.
    text = text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")
    text = text.removesuffix("\x1a")
    return _CODING_LINE.sub(r"\1utf-8", text) if language == "python" else text


def _encoding(data: bytes, language: str) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if language != "python" or data.startswith(codecs.BOM_UTF8):
        return "utf-8-sig"
    import tokenize

    return tokenize.detect_encoding(io.BytesIO(data).readline)[0]
