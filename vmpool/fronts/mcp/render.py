"""Turns results into content that fits what MCP clients pass on to a model."""

import base64
import re
from collections.abc import Mapping
from typing import Any

from mcp.types import CallToolResult, ContentBlock, ImageContent, TextContent

from guest_agent.excerpt import Excerpt
from vmpool.client.results import FileInfo
from vmpool.text import printable

STREAM_BYTES = 8_000
"""Of each stream. Some clients cut a result at about 10,000 tokens."""
IMAGE_BYTES = 700_000
"""Of all images in a result. Some clients reject a result above 1 MB, after base64."""
_ASIDE_BYTES = 4_000
_MAX_IMAGES = 20
_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
}


def text_result(*texts: str, is_error: bool = False) -> CallToolResult:
    """Returns a result with one block for each text."""
    return CallToolResult(content=[TextContent(text=text) for text in texts], is_error=is_error)


def image_type(data: bytes) -> str | None:
    """Finds an image's MIME type by its content, since a model's API rejects a turn with a wrong one."""
    return next((mime_type for mime_type, signature in _SIGNATURES.items() if signature.match(data)), None)


def image_block(data: bytes) -> ImageContent:
    """Returns an image as a block of content."""
    return ImageContent(data=base64.b64encode(data).decode(), mime_type=image_type(data) or "")


def _shorten(text: str) -> str:
    excerpt = Excerpt(_ASIDE_BYTES)
    excerpt.add(text.encode())
    return excerpt.text()


def _display_text(bundle: dict[str, Any]) -> str:
    plain = bundle.get("text/plain", "")
    preferred = ["text/markdown", "text/latex", "application/json"]
    if not plain or re.fullmatch(r"<.* object( at \w+)?>", plain):
        preferred += ["text/html", "image/svg+xml"]
    return str(next((bundle[mime_type] for mime_type in preferred if mime_type in bundle), plain))


def _displays(result: Mapping[str, Any], notes: list[str]) -> tuple[str, list[ContentBlock]]:
    texts: list[str] = []
    images: list[ContentBlock] = []
    room, left_out = IMAGE_BYTES, 0
    for bundle in result.get("displays", ()):
        image = next((data for data in bundle.values() if isinstance(data, bytes) and image_type(data)), None)
        if image is None:
            texts.append(_display_text(bundle))
        elif len(image) <= room and len(images) < _MAX_IMAGES:
            room -= len(image)
            images.append(image_block(image))
        else:
            left_out += 1
    if left_out:
        notes.append(f"{left_out} more images did not fit in the result. Save them, and use read_file.")
    if texts and texts[-1] == result["value"]:
        texts.pop()
    return _shorten("\n".join(texts)), images


def _error_text(error: dict[str, Any] | None) -> str:
    if not error:
        return ""
    if error["kind"] == "exit":
        return f"Exited with code {error['exit_code']}" + (
            "" if error["message"].isdigit() else f": {error['message']}"
        )
    if error["kind"] == "exception":
        return _shorten(error["traceback"] or f"{error['name']}: {error['message']}")
    return f"{_shorten(error['traceback'])}{_shorten(error['message'])}"


def work_result(result: Mapping[str, Any], *more_notes: str) -> CallToolResult:
    """Renders the result of a cell, a command or a job.

    The guest's own text comes first. What vmpool says about it is a block apart, never glued on.
    """
    notes = [*result["notes"], *more_notes]
    shown, images = _displays(result, notes)
    sections = {
        "stdout": result["stdout"],
        "stderr": result["stderr"],
        "display": shown,
        "value": result.get("value") or "",
        "error": _error_text(result.get("error")),
    }
    present = {name: text for name, text in sections.items() if text}
    if list(present) in (["stdout"], ["value"]):
        (output,) = present.values()
    else:
        *leading, last = [f"[{name}]\n{text}" for name, text in present.items()] or [""]
        output = "".join(text if text.endswith("\n") else f"{text}\n" for text in leading) + last
    if result.get("exit_code") is not None:
        notes.insert(0, f"Exit code {result['exit_code']}.")
    content = [TextContent(text=output or "(no output)"), *images] if output or not images else images
    if notes:
        content.append(TextContent(text=f"[{' '.join(notes)}]"))
    return CallToolResult(content=content)


def listing_line(entry: FileInfo) -> str:
    """Formats one entry of a directory."""
    name = printable(entry.name.encode(errors="surrogateescape"), 255)
    if entry.link_target is not None:
        return f"{name} -> {printable(entry.link_target.encode(errors='surrogateescape'), 255)}"
    return f"{name}/" if entry.type == "directory" else f"{name}  {entry.size} bytes"
