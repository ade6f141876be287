"""Encodes a cell's value and displays as the code interpreter's results."""

import base64

from guest_agent.layout import CHART_PART, TABLE_PART
from vmpool.fronts.e2b.exchange import as_json

_FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    TABLE_PART: "data",
    CHART_PART: "chart",
}
_ONE_LINE = bytes(code if 32 <= code < 127 else 32 for code in range(256))


def result_line(bundle: dict[str, str | bytes], is_value: bool) -> bytes:
    """Encodes one display as a line of JSON."""
    known = {"type": b'"result"', "is_main_result": as_json(is_value)}
    extra = {}
    for mime_type, content in bundle.items():
        if mime_type in _FIELDS:
            known[_FIELDS[mime_type]] = _encoded(mime_type, content)
        else:
            extra[mime_type] = _encoded(mime_type, content)
    return _object(known | {"extra": _object(extra)} if extra else known) + b"\n"


def _object(fields: dict[str, bytes]) -> bytes:
    return b"{" + b",".join(as_json(name) + b":" + value for name, value in fields.items()) + b"}"


def _encoded(mime_type: str, content: str | bytes) -> bytes:
    if isinstance(content, bytes):
        return b'"' + base64.b64encode(content) + b'"'
    if mime_type.endswith("json"):
        # Parsing would let a guest grow the daemon's memory. Bad JSON spoils only the guest's own result.
        return content.encode().translate(_ONE_LINE)
    is_quoted = len(content) >= 2 and content[0] == content[-1] and content[0] in "'\""
    return as_json(content[1:-1] if is_quoted and mime_type == "text/plain" else content)
