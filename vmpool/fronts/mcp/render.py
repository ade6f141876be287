"""Turns results into content that fits what MCP clients pass on to a model."""

import base64
import re
from collections.abc import Mapping
from typing import Any

from mcp.types import CallToolResult, ContentBlock, ImageContent, TextContent

from guest_agent.excerpt import Excerpt
from guest_agent.layout import PLOTLY_PART
from guest_agent.screen import as_seen
from vmpool.client.results import FileInfo, interleave
from vmpool.text import decoded, printable

STREAM_BYTES = 8_000
"""Of each stream. Some clients cut a result at about 10,000 tokens."""
IMAGE_BYTES = 700_000
"""Of all images in a result. Some clients reject a result above 1 MB, after base64."""
_ASIDE_BYTES = 4_000
_MAX_CUT_DISPLAYS = 20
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


def remark(*notes: str) -> TextContent:
    """Returns what vmpool itself has to say, as a block that cannot pass for a part of the guest's text."""
    return TextContent(text=f"[{' '.join(notes)}]")


def image_type(data: bytes) -> str | None:
    """Finds an image's MIME type by its content, since a model's API rejects a turn with a wrong one."""
    return next((mime_type for mime_type, signature in _SIGNATURES.items() if signature.match(data)), None)


def image_block(data: bytes) -> ImageContent:
    """Returns an image as a block of content."""
    return ImageContent(data=base64.b64encode(data).decode(), mime_type=image_type(data) or "")


def _shorten(text: str, limit: int = _ASIDE_BYTES) -> str:
    excerpt = Excerpt(limit)
    excerpt.add(text.encode())
    return excerpt.text()


def _display_text(bundle: dict[str, Any]) -> str:
    plain = bundle.get("text/plain", "")
    preferred = ["text/markdown", "text/latex", "application/json"]
    if not plain or re.fullmatch(r"<.* object( at \w+)?>", plain):
        preferred += ["text/html", "image/svg+xml"]
    return str(next((bundle[mime_type] for mime_type in preferred if mime_type in bundle), plain))


def _image_in(bundle: dict[str, Any]) -> bytes | None:
    return next((data for data in bundle.values() if isinstance(data, bytes) and image_type(data)), None)


def _texts_of_displays(result: Mapping[str, Any]) -> list[str]:
    """Returns each display's text. An image needs none, and neither does one that repeats the value."""
    texts = [
        "" if _image_in(bundle) and PLOTLY_PART not in bundle else _display_text(bundle)
        for bundle in result.get("displays", ())
    ]
    if texts and texts[-1] == result["value"]:
        texts[-1] = ""
    return texts


def displays_if_cut(result: Mapping[str, Any]) -> str | None:
    """Returns the text of all displays, if that is too long for a result."""
    whole = "\n".join(filter(None, _texts_of_displays(result)))
    return whole if len(whole.encode()) > STREAM_BYTES else None


def _fitted_displays(result: Mapping[str, Any], notes: list[str]) -> list[dict[str, Any]]:
    """Reduces each display to a text and an image, as far as there is room."""
    texts = _texts_of_displays(result)
    if displays_if_cut(result):
        with_text = [index for index, text in enumerate(texts) if text]
        kept = {*with_text[: _MAX_CUT_DISPLAYS - 1], with_text[-1]}
        texts = [
            _shorten(text, STREAM_BYTES // len(kept)) if index in kept else ""
            for index, text in enumerate(texts)
        ]
        if len(kept) < len(with_text):
            notes.append(f"{len(with_text) - len(kept)} displays before the last were cut.")
    fitted = []
    room, shown, left_out = IMAGE_BYTES, 0, 0
    for text, bundle in zip(texts, result.get("displays", ()), strict=True):
        image = _image_in(bundle)
        if image and (len(image) > room or shown == _MAX_IMAGES):
            image, left_out = None, left_out + 1
        elif image:
            room, shown = room - len(image), shown + 1
        fitted.append({"text": text, "image": image})
    if left_out:
        notes.append(f"{left_out} more images did not fit in the result. Save them, and use read_file.")
    return fitted


def _error_text(error: dict[str, Any] | None) -> str:
    if not error:
        return ""
    if error["kind"] == "exit":
        return f"Exited with code {error['exit_code']}" + (
            "" if error["message"].isdigit() else f": {_shorten(error['message'])}"
        )
    if error["kind"] == "exception":
        return str(error["traceback"] or _shorten(f"{error['name']}: {error['message']}"))
    return f"{error['traceback']}{_shorten(error['message'])}"


def _sections(result: Mapping[str, Any], notes: list[str]) -> list[tuple[str, str | bytes]]:
    """Lists a result's texts, each with its heading, and its images, in the order in which they were made."""
    found: list[tuple[str, Any]] = [("earlier output", result.get("earlier_output"))]
    displays, offsets = _fitted_displays(result, notes), result.get("display_offsets", [])
    for kind, data in interleave(result["stdout"], result["stderr"], displays, offsets):
        found += [(kind, data["text"]), ("image", data["image"])] if kind == "display" else [(kind, data)]
    found += [("value", result.get("value")), ("error", _error_text(result.get("error")))]
    # The agent has done this for stdout and stderr, unless it is an older one.
    seen = [
        (name, decoded(as_seen(data.encode())) if isinstance(data, str) else data) for name, data in found
    ]
    return [(name, data) for name, data in seen if data]


def _blocks(sections: list[tuple[str, str | bytes]]) -> list[ContentBlock]:
    """Joins the texts between two images into one block. Only plain output needs no headings."""
    headings = {name for name, data in sections if isinstance(data, str)}
    blocks: list[ContentBlock] = []
    previous = None
    for name, data in sections:
        if isinstance(data, bytes):
            blocks.append(image_block(data))
            previous = None
            continue
        text = data if name == previous or headings in ({"stdout"}, {"value"}) else f"[{name}]\n{data}"
        if previous and isinstance(last := blocks[-1], TextContent):
            last.text += text if last.text.endswith("\n") else f"\n{text}"
        else:
            blocks.append(TextContent(text=text))
        previous = name
    return blocks


def work_result(result: Mapping[str, Any], *more_notes: str) -> CallToolResult:
    """Renders the result of a cell, a command or a job.

    The guest's own text comes first. What vmpool says about it is a block apart, never glued on.
    """
    notes = [*result["notes"], *more_notes]
    content = _blocks(_sections(result, notes)) or [TextContent(text="(no output)")]
    if result.get("exit_code") is not None:
        notes.insert(0, f"Exit code {result['exit_code']}.")
    return CallToolResult(content=[*content, remark(*notes)] if notes else content)


def listing_line(entry: FileInfo) -> str:
    """Formats one entry of a directory."""
    name = printable(entry.name.encode(errors="surrogateescape"), 255)
    if entry.link_target is not None:
        return f"{name} -> {printable(entry.link_target.encode(errors='surrogateescape'), 255)}"
    return f"{name}/" if entry.type == "directory" else f"{name}  {entry.size} bytes"
