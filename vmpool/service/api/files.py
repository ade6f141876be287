"""File calls. Contents and listings stream through, so the daemon never holds them whole."""

import errno
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from guest_agent.protocol import ProtocolError
from vmpool import limits
from vmpool.agent.replies import (
    DETAILED_ENTRIES,
    ENTRIES,
    DetailedStatReply,
    ListReply,
    ReadReply,
    Reply,
    StatReply,
    WriteReply,
    parse_record,
)
from vmpool.errors import BadRequest, FileError
from vmpool.service import requests
from vmpool.service.api.context import Context
from vmpool.service.api.run import start_job
from vmpool.text import printable, size

_DEEPEST = 2048


def _arguments(context: Context, request: requests.OnPath, **more: Any) -> dict[str, Any]:
    fields = request.model_dump(exclude={"sandbox"})
    return {**fields, "timeout_s": context.timeout_s(request.timeout_s), **more}


async def read(context: Context, request: requests.ReadFile) -> dict[str, Any]:
    left = request.max_bytes if request.length is None else min(request.length, request.max_bytes)

    def forward(_: str, data: bytes | int) -> Awaitable[None] | None:
        nonlocal left
        if isinstance(data, int) or len(data) > left:
            raise ProtocolError("more of a file than was asked for")
        left -= len(data)
        return context.emit("data", data)

    arguments = _arguments(context, request, while_moving=True)
    reply = await context.call(request.sandbox, ReadReply, "file.read", arguments, on_output=forward)
    return reply.model_dump()


async def write(context: Context, request: requests.WriteFile) -> bytes:
    """Gives the whole path."""
    sandbox = await context.sandbox(request.sandbox)
    most = min(limits.MAX_FILE_BYTES, sandbox.lease.disk_mib << 20)

    def check(count: int) -> None:
        if count > most:
            limit = "limit for a file" if most == limits.MAX_FILE_BYTES else "size of the sandbox's disk"
            raise FileError(f"{printable(request.path)}: Larger than {size(most)}, the {limit}.", errno.EFBIG)

    async def content() -> AsyncIterator[bytes]:
        assert context.upload
        total = 0
        async for block in context.upload:
            total += len(block)
            check(total)
            yield block

    check(request.size or 0)
    arguments = _arguments(context, request, while_moving=True)
    return (await context.call(sandbox, WriteReply, "file.write", arguments, more_data=content())).path


async def stat(context: Context, request: requests.OnPath) -> list[Any]:
    shape: Any = DetailedStatReply if request.details else StatReply
    reply = await context.call(request.sandbox, shape, "file.stat", _arguments(context, request))
    return [reply.path, reply.entry]


async def list_entries(context: Context, request: requests.ListFiles) -> dict[str, Any]:
    left = request.first or limits.MAX_ENTRIES
    depth = _DEEPEST if request.recursive else min(request.depth, _DEEPEST)
    arguments = _arguments(context, request, max_entries=left, depth=depth)

    def forward(_: str, data: bytes | int) -> Awaitable[None] | None:
        nonlocal left
        entries = parse_record(DETAILED_ENTRIES if request.details else ENTRIES, data)
        left -= len(entries)
        if left < 0:
            raise ProtocolError("more entries than were asked for")
        return context.emit("entries", entries)

    reply = await context.call(request.sandbox, ListReply, "file.list", arguments, on_output=forward)
    if reply.more and not request.first:
        raise BadRequest(
            f"{printable(request.path)} holds more than {limits.MAX_ENTRIES} entries, "
            "the limit for a listing. List a part of it."
        )
    return reply.model_dump()


def watching(request: requests.Watch) -> dict[str, Any]:
    return {"kind": "watch", **request.model_dump(exclude={"sandbox"})}


async def watch(context: Context, request: requests.Watch) -> dict[str, Any]:
    return await start_job(context, await context.sandbox(request.sandbox), watching(request), request.path)


def change(kind: str) -> Callable[[Context, requests.OnPath], Awaitable[None]]:
    async def call(context: Context, request: requests.OnPath) -> None:
        await context.call(request.sandbox, Reply, kind, _arguments(context, request))

    return call
