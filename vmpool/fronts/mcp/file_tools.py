"""Defines the tools for files. Each tool's docstring is what the model reads."""

import asyncio
import base64
import binascii
import errno
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal

from mcp.types import CallToolResult
from pydantic import Field

from guest_agent.layout import APP_DIR
from vmpool.client import calls, file_calls
from vmpool.client.call import Call, raw
from vmpool.errors import BadRequest, FileError
from vmpool.fronts.mcp import editing, paging, render
from vmpool.fronts.mcp.backend import Backend, Declined, lasting_sandbox
from vmpool.fronts.mcp.paging import PAGE_BYTES
from vmpool.host.keyed_lock import KeyedLock
from vmpool.text import printable, size

Positive = Annotated[int, Field(ge=1)] | None

_MAX_LISTED = 500
_MAX_EDITED_BYTES = 4 << 20
_SCALE_IMAGE = f'python3 -I {APP_DIR}/guest_agent/python_cell/images.py "$(cat)" {render.IMAGE_BYTES}'


class FileTools:
    """Holds the tools that read, write, list and export files."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        # By sandbox. A model sends several edits of one file at once.
        self._editing = KeyedLock()

    async def read_file(
        self,
        path: str,
        sandbox_id: str | None = None,
        line: Positive = None,
        lines: Positive = None,
        offset: Annotated[int, Field(ge=0)] = 0,
    ) -> CallToolResult:
        """Read a text file a page at a time, or look at an image. Start at a line (from 1) or at a byte
        offset. lines limits how many lines come back. Example: {"path": "notes.txt"}"""
        if line and offset:
            raise BadRequest("Bad offset: give either that or a line.")
        async with lasting_sandbox(self._backend, sandbox_id) as box:
            start, file = await self._read(box, path, 0, PAGE_BYTES + 1)
            if not offset and render.image_type(start):
                return await self._read_image(box, file)
            if codec := editing.utf_16_codec(start):
                whole = (await self._read_whole(box, path))[2:].decode(codec, "replace").encode()
                read, total = partial(_slice, whole), len(whole)
            else:
                read, total = partial(self._read_range, box, path), file["size"]
            if line:
                offset = await paging.offset_of_line(read, line)
            data = await read(offset, PAGE_BYTES + 1) if offset or codec else start
        return render.text_result(
            *paging.page(data, offset, total, line or (1 if lines and not offset else None), lines)
        )

    async def _read(
        self, box: calls.SandboxAddress, path: str, offset: int, length: int
    ) -> tuple[bytes, dict[str, Any]]:
        """Returns a range of a file, and the file's whole path and size."""
        blocks: list[bytes] = []
        parameters = {"sandbox": box.id, "path": path, "offset": offset, "length": length}
        file = await self._backend.send(
            Call("file.read", parameters, dict, lambda _, data: blocks.append(data))
        )
        return b"".join(blocks), file

    async def _read_range(self, box: calls.SandboxAddress, path: str, offset: int, length: int) -> bytes:
        return (await self._read(box, path, offset, length))[0]

    async def _read_whole(self, box: calls.SandboxAddress, path: str) -> bytes:
        data = await self._read_range(box, path, 0, _MAX_EDITED_BYTES + 1)
        if len(data) > _MAX_EDITED_BYTES:
            raise Declined(f"{printable(path)} has more than {size(_MAX_EDITED_BYTES)}. Use run_code for it.")
        return data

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
        async with lasting_sandbox(self._backend, sandbox_id) as box:
            await self._backend.send(file_calls.write_file(box, path, data))
        return render.text_result(f"Wrote {len(data)} bytes to {printable(path)}.")

    async def edit_file(
        self, path: str, old: str, new: str, all: bool = False, sandbox_id: str | None = None
    ) -> CallToolResult:
        """Replace the exact text old by new in a file. old must occur once, unless all is set.
        Example: {"path": "notes.txt", "old": "hello", "new": "hello again"}"""
        old, new = (text.encode(errors="replace").decode() for text in (old, new))
        async with lasting_sandbox(self._backend, sandbox_id) as box, self._editing[box.id]:
            before = await self._read_whole(box, path)
            after, lines = await asyncio.to_thread(editing.edit, before, old, new, all, 2 * _MAX_EDITED_BYTES)
            await self._backend.send(file_calls.write_file(box, path, after))
        times = "once" if len(lines) == 1 else f"{len(lines)} times"
        return render.text_result(
            f"Replaced it {times} in {printable(path)}, at {editing.name_lines(lines)}."
        )

    async def export_file(self, path: str, sandbox_id: str | None = None) -> CallToolResult:
        """Hand a finished file to the user, without its bytes passing through you. The user sees no other
        file of the sandbox. Example: {"path": "notes.txt"}"""
        async with lasting_sandbox(self._backend, sandbox_id) as box:
            try:
                _, file = await self._read(box, path, 0, 0)
            except FileError as error:
                if error.errno == errno.EISDIR:
                    raise Declined(f"{printable(path)} is a directory. Zip it, and export that.") from None
                raise
            where = await self._backend.export(box, path)
        return render.text_result(f"Exported {printable(path)} ({size(file['size'])}). {where}")

    async def list_files(self, path: str = ".", sandbox_id: str | None = None) -> CallToolResult:
        """List a directory. Relative paths start where commands do.
        Example: {"path": "."}"""
        async with lasting_sandbox(self._backend, sandbox_id) as box:
            entries = await self._backend.send(file_calls.list_files(box, path, limit=_MAX_LISTED + 1))
        lines: list[str] = []
        room = PAGE_BYTES
        for line in map(render.listing_line, entries[:_MAX_LISTED]):
            if (room := room - len(line) - 1) < 0:
                break
            lines.append(line)
        if len(lines) < len(entries):
            return render.text_result(
                "\n".join(lines), f"[Only the first {len(lines)} entries. Use run_command.]"
            )
        return render.text_result("\n".join(lines) or "(empty)")


async def _slice(data: bytes, offset: int, length: int) -> bytes:
    return data[offset : offset + length]
