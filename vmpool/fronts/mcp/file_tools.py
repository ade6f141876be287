"""Defines the tools for files. Each tool's docstring is what the model reads."""

import base64
import binascii
from contextlib import suppress
from typing import Annotated, Any, Literal

from mcp.types import CallToolResult
from pydantic import Field

from guest_agent.excerpt import continuation_bytes, whole_characters
from guest_agent.layout import APP_DIR
from vmpool.client import calls, file_calls
from vmpool.client.call import Call, raw
from vmpool.errors import BadRequest
from vmpool.fronts.mcp import render
from vmpool.fronts.mcp.backend import Backend
from vmpool.text import decoded, printable, size

_PAGE_BYTES = 16_000
_MAX_LISTED = 500
_SCALE_IMAGE = f'python3 -I {APP_DIR}/guest_agent/python_cell/images.py "$(cat)" {render.IMAGE_BYTES}'


def _require_sandbox(sandbox_id: str | None) -> calls.SandboxAddress:
    if sandbox_id is None:
        raise BadRequest("Files need a sandbox that lasts. Call create_sandbox, and pass its sandbox_id.")
    return calls.SandboxAddress(sandbox_id)


class FileTools:
    """Holds the tools that read, write and list files."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    async def read_file(
        self, path: str, sandbox_id: str | None = None, offset: Annotated[int, Field(ge=0)] = 0
    ) -> CallToolResult:
        """Read a text file a page at a time, from a byte offset, or look at an image.
        Example: {"path": "notes.txt"}"""
        async with self._backend.sandbox(sandbox_id) as found:
            box = _require_sandbox(found)
            blocks: list[bytes] = []
            parameters = {"sandbox": box.id, "path": path, "offset": offset, "length": _PAGE_BYTES + 1}
            file = await self._backend.send(
                Call("file.read", parameters, dict, lambda _, data: blocks.append(data))
            )
            page = b"".join(blocks)
            if offset == 0 and render.image_type(page):
                return await self._read_image(box, file)
        if not page:
            return render.text_result(f"[Nothing at offset {offset}: the file has {file['size']} bytes.]")
        more = len(page) > _PAGE_BYTES
        end = whole_characters(page[:_PAGE_BYTES]) if more else len(page)
        shown = page[continuation_bytes(page) if offset else 0 : end]
        text = decoded(shown)
        if "\0" in text or text.count("\ufffd") > 0.3 * len(text):
            return render.text_result(
                f"[This is a binary file of {size(file['size'])}. Inspect it with run_code.]"
            )
        notes = []
        if text.encode() != shown:
            notes.append("[Bytes that are not UTF-8 show as \ufffd. Writing this text back would lose them.]")
        if more:
            notes.append(
                f"[Bytes {offset} to {offset + end} of {file['size']}. Read on with offset={offset + end}.]"
            )
        return render.text_result(text, *notes)

    async def _read_image(self, box: calls.SandboxAddress, file: dict[str, Any]) -> CallToolResult:
        scale = raw(
            "run_command",
            sandbox=box.id,
            command=_SCALE_IMAGE,
            stdin=file["path"],
            max_output_bytes=2 * render.IMAGE_BYTES,
        )
        done = await self._backend.send(scale)
        image = b""
        with suppress(ValueError):
            image = base64.b64decode(done["stdout"].strip(), validate=True)
        if not image and file["size"] <= render.IMAGE_BYTES:
            image = await self._backend.send(
                file_calls.read_file(box, file["path"], length=render.IMAGE_BYTES)
            )
        if render.image_type(image) and len(image) <= render.IMAGE_BYTES:
            return CallToolResult(content=[render.image_block(image)])
        return render.text_result(
            f"[This image of {size(file['size'])} is too large, and could not be scaled.]"
        )

    async def write_file(
        self,
        path: str,
        content: str,
        sandbox_id: str | None = None,
        encoding: Literal["utf-8", "base64"] = "utf-8",
    ) -> CallToolResult:
        """Create or replace a file, and its directories.
        Example: {"path": "notes.txt", "content": "hello"}"""
        try:
            data = (
                base64.b64decode("".join(content.split()), validate=True)
                if encoding == "base64"
                else content.encode()
            )
        except (binascii.Error, ValueError) as error:
            raise BadRequest(f"Bad content: it is not valid {encoding} ({error}).") from None
        async with self._backend.sandbox(sandbox_id) as found:
            await self._backend.send(file_calls.write_file(_require_sandbox(found), path, data))
        return render.text_result(f"Wrote {len(data)} bytes to {printable(path)}.")

    async def list_files(self, path: str = ".", sandbox_id: str | None = None) -> CallToolResult:
        """List a directory. Relative paths start where commands do.
        Example: {"path": "."}"""
        async with self._backend.sandbox(sandbox_id) as found:
            entries = await self._backend.send(
                file_calls.list_files(_require_sandbox(found), path, limit=_MAX_LISTED + 1)
            )
        lines: list[str] = []
        room = _PAGE_BYTES
        for line in map(render.listing_line, entries[:_MAX_LISTED]):
            if (room := room - len(line) - 1) < 0:
                break
            lines.append(line)
        if len(lines) < len(entries):
            return render.text_result(
                "\n".join(lines), f"[Only the first {len(lines)} entries. Use run_command.]"
            )
        return render.text_result("\n".join(lines) or "(empty)")
