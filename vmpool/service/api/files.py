"""Serves the methods on files. Contents and listings stream through, so the daemon never holds them whole."""

import errno
from collections.abc import AsyncIterator, Awaitable
from typing import Any

from guest_agent.protocol import ProtocolError
from vmpool import limits
from vmpool.agent import replies
from vmpool.agent.replies import ListReply, Reply, WriteReply
from vmpool.errors import BadRequest, FileError
from vmpool.rpc import requests
from vmpool.service.api.agent_calls import AgentHandlers
from vmpool.service.api.context import Context
from vmpool.service.api.method import Method
from vmpool.text import printable, size

_DEEPEST = 2048


class FileHandlers(AgentHandlers):
    """Serves the methods that read and change a sandbox's files."""

    @Method("file.read")
    async def read(self, context: Context, request: requests.ReadFile) -> dict[str, Any]:
        """Streams a file, as events of the kind `data`."""
        left = request.max_bytes if request.length is None else min(request.length, request.max_bytes)

        def forward(_: str, data: bytes | int) -> Awaitable[None] | None:
            nonlocal left
            if isinstance(data, int) or len(data) > left:
                raise ProtocolError("more of a file than was asked for")
            left -= len(data)
            return context.emit("data", data)

        reply = await self._relay(context, request, replies.ReadReply, forward, while_moving=True)
        return reply.model_dump()

    @Method("file.write", uploads=True)
    async def write(self, context: Context, request: requests.WriteFile) -> bytes:
        """Stores an upload, and returns the file's absolute path."""
        sandbox = await self.manager.use(context.caller, request.sandbox)
        most = min(limits.MAX_FILE_BYTES, sandbox.lease.disk_mib << 20)

        def check(count: int) -> None:
            if count > most:
                limit = "limit for a file" if most == limits.MAX_FILE_BYTES else "size of the sandbox's disk"
                problem = f"Larger than {size(most)}, the {limit}"
                raise FileError(f"{printable(request.path)}: {problem}.", errno.EFBIG)

        async def content() -> AsyncIterator[bytes]:
            assert context.upload
            total = 0
            async for block in context.upload:
                total += len(block)
                check(total)
                yield block

        check(request.size or 0)
        arguments = self._arguments(request) | {"while_moving": True}
        reply = await sandbox.call(context.call_id, WriteReply, "file.write", arguments, b"", content())
        return reply.path

    @Method("file.stat")
    async def stat(self, context: Context, request: requests.OnPath) -> list[Any]:
        """Returns a file's absolute path and its entry."""
        shape: Any = replies.DetailedStatReply if request.details else replies.StatReply
        reply = await self._relay(context, request, shape)
        return [reply.path, reply.entry]

    @Method("file.list")
    async def list_entries(self, context: Context, request: requests.ListFiles) -> dict[str, Any]:
        """Streams a directory's entries, as events of the kind `entries`."""
        left = request.first or limits.MAX_ENTRIES
        depth = _DEEPEST if request.recursive else min(request.depth, _DEEPEST)
        shape = replies.DETAILED_ENTRIES if request.details else replies.ENTRIES

        def forward(_: str, data: bytes | int) -> Awaitable[None] | None:
            nonlocal left
            entries = replies.parse_record(shape, data)
            left -= len(entries)
            if left < 0:
                raise ProtocolError("more entries than were asked for")
            return context.emit("entries", entries)

        reply = await self._relay(context, request, ListReply, forward, max_entries=left, depth=depth)
        if reply.more and not request.first:
            raise BadRequest(
                f"{printable(request.path)} holds more than {limits.MAX_ENTRIES} entries, "
                "the limit for a listing. List a part of it."
            )
        return reply.model_dump()

    @Method("file.make_directory", requests.MakeDirectory)
    @Method("file.make_symlink", requests.MakeSymlink)
    @Method("file.set_workdir", requests.OnPath)
    @Method("file.move", requests.Move)
    @Method("file.remove", requests.Recursive)
    async def change(self, context: Context, request: requests.OnPath) -> None:
        """Makes, moves or removes a path, or makes it the sandbox's working directory."""
        await self._relay(context, request, Reply)
