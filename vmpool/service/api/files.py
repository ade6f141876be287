"""Serves the methods on files. Contents and listings stream through, so the daemon never holds them whole."""

import errno
from collections.abc import AsyncIterator, Awaitable
from typing import Any

from guest_agent.protocol import ProtocolError
from vmpool import limits
from vmpool.agent import replies
from vmpool.agent.replies import Reply
from vmpool.errors import BadRequest, FileError
from vmpool.rpc import requests
from vmpool.service.api.agent_calls import AgentHandlers
from vmpool.service.api.context import Context
from vmpool.service.api.method import method
from vmpool.text import printable, size

_DEEPEST = 2048


class FileHandlers(AgentHandlers):
    """Serves the methods that read and change a sandbox's files."""

    @method("file.read")
    async def read(self, context: Context, request: requests.ReadFile) -> dict[str, Any]:
        """Streams a file, as events of the kind `data`."""
        left = request.max_bytes if request.length is None else min(request.length, request.max_bytes)

        def forward(_: str, data: bytes | int) -> Awaitable[None] | None:
            nonlocal left
            if isinstance(data, int) or len(data) > left:
                raise ProtocolError("more of a file than was asked for")
            left -= len(data)
            return context.emit("data", data)

        arguments = self._arguments(request, while_moving=True)
        reply = await self._ask(
            context, request.sandbox, replies.ReadReply, "file.read", arguments, b"", forward
        )
        return reply.model_dump()

    @method("file.write", uploads=True)
    async def write(self, context: Context, request: requests.WriteFile) -> bytes:
        """Stores an upload, and returns the file's absolute path."""
        sandbox = await self.manager.use(context.caller, request.sandbox)
        most = min(limits.MAX_FILE_BYTES, sandbox.lease.disk_mib << 20)

        def check(count: int) -> None:
            if count > most:
                limit = "limit for a file" if most == limits.MAX_FILE_BYTES else "size of the sandbox's disk"
                raise FileError(
                    f"{printable(request.path)}: Larger than {size(most)}, the {limit}.", errno.EFBIG
                )

        async def content() -> AsyncIterator[bytes]:
            assert context.upload
            total = 0
            async for block in context.upload:
                total += len(block)
                check(total)
                yield block

        check(request.size or 0)
        arguments = self._arguments(request, while_moving=True)
        reply = await sandbox.call(
            context.call_id, replies.WriteReply, "file.write", arguments, b"", content()
        )
        return reply.path

    @method("file.stat")
    async def stat(self, context: Context, request: requests.OnPath) -> list[Any]:
        """Returns a file's absolute path and its entry."""
        shape: Any = replies.DetailedStatReply if request.details else replies.StatReply
        reply = await self._ask(context, request.sandbox, shape, "file.stat", self._arguments(request))
        return [reply.path, reply.entry]

    @method("file.list")
    async def list_entries(self, context: Context, request: requests.ListFiles) -> dict[str, Any]:
        """Streams a directory's entries, as events of the kind `entries`."""
        left = request.first or limits.MAX_ENTRIES
        depth = _DEEPEST if request.recursive else min(request.depth, _DEEPEST)
        arguments = self._arguments(request, max_entries=left, depth=depth)

        def forward(_: str, data: bytes | int) -> Awaitable[None] | None:
            nonlocal left
            entries = replies.parse_record(
                replies.DETAILED_ENTRIES if request.details else replies.ENTRIES, data
            )
            left -= len(entries)
            if left < 0:
                raise ProtocolError("more entries than were asked for")
            return context.emit("entries", entries)

        reply = await self._ask(
            context, request.sandbox, replies.ListReply, "file.list", arguments, b"", forward
        )
        if reply.more and not request.first:
            raise BadRequest(
                f"{printable(request.path)} holds more than {limits.MAX_ENTRIES} entries, "
                "the limit for a listing. List a part of it."
            )
        return reply.model_dump()

    @method("file.make_directory")
    async def make_directory(self, context: Context, request: requests.MakeDirectory) -> None:
        """Makes a directory and its parents."""
        await self._ask(context, request.sandbox, Reply, "file.make_directory", self._arguments(request))

    @method("file.make_symlink")
    async def make_symlink(self, context: Context, request: requests.MakeSymlink) -> None:
        """Makes a symbolic link."""
        await self._ask(context, request.sandbox, Reply, "file.make_symlink", self._arguments(request))

    @method("file.move")
    async def move(self, context: Context, request: requests.Move) -> None:
        """Moves a file or a directory."""
        await self._ask(context, request.sandbox, Reply, "file.move", self._arguments(request))

    @method("file.remove")
    async def remove(self, context: Context, request: requests.Recursive) -> None:
        """Removes a file or a directory."""
        await self._ask(context, request.sandbox, Reply, "file.remove", self._arguments(request))

    def _arguments(self, request: requests.OnPath, **more: Any) -> dict[str, Any]:
        fields = request.model_dump(exclude={"sandbox"})
        return {**fields, "timeout_s": self._timeout_s(request.timeout_s), **more}
