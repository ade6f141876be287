"""Reads and writes files at /files, with a key or with a URL that one has signed."""

import mimetypes
import posixpath
import time
from typing import Any
from urllib.parse import quote, urlencode

from vmpool.fronts.e2b.exchange import Exchange
from vmpool.fronts.e2b.failures import Failure
from vmpool.fronts.e2b.filesystem import on_path
from vmpool.fronts.e2b.uploads import Blocks, Form, unzipped
from vmpool.service.auth.keys import Credential, signature
from vmpool.text import decoded

PATH = "/files"

_METADATA = "x-metadata-"
_MAX_FILES = 10_000
# The guest chose the content, and this origin is the daemon's.
_INERT = {"content-security-policy": "sandbox", "x-content-type-options": "nosniff"}


def signed_download(path: str, key: str, expires_at: int) -> str:
    """Returns the path and the query of a URL that reads a file until it expires."""
    proof = signature(f"{path}:read::{key}:{expires_at}")
    return f"{PATH}?{urlencode({'path': path, 'signature': proof, 'signature_expiration': expires_at})}"


def signed_by(exchange: Exchange) -> Credential:
    """Returns a signed URL's credential, or raises if its expiry is malformed or past."""
    query = exchange.query
    expiry = query.get("signature_expiration")
    if expiry is not None and not (expiry.isascii() and expiry.isdigit() and len(expiry) <= 18):
        raise Failure(400, "signature_expiration must be a whole number.")
    if expiry and int(expiry) < time.time():
        raise Failure(401, "signature is already expired")
    operation = "read" if exchange.method == "GET" else "write"
    before = f"{query.get('path', '')}:{operation}:{query.get('username', '')}:"
    after = f":{expiry}" if expiry else ""
    # A plus sign that nobody escaped arrives as a space.
    return Credential("signature", query["signature"].replace(" ", "+"), before, after)


async def answer(exchange: Exchange) -> None:
    """Serves a download or an upload."""
    if exchange.method == "GET":
        await _download(exchange)
    elif exchange.method == "POST":
        await _upload(exchange)
    else:
        raise Failure(405, "Read a file with GET, and write one with POST.")


def _named(exchange: Exchange) -> str:
    if not (path := exchange.query.get("path")):
        raise Failure(400, "Give the file's path in the query.")
    return path


async def _download(exchange: Exchange) -> None:
    async def begin(**more: str) -> None:
        name = posixpath.basename(path)
        kind = mimetypes.types_map.get(posixpath.splitext(name)[1].lower(), "application/octet-stream")
        disposition = f"inline; filename*=UTF-8''{quote(name, safe='')}"
        exchange.reply_headers |= {**_INERT, "content-type": kind, "content-disposition": disposition, **more}
        await exchange.begin()

    async def emit(_: str, data: bytes) -> None:
        if not exchange.has_begun:
            await begin()
        await exchange.write(data)

    path = _named(exchange)
    await exchange.body()
    await exchange.call_inside("file.read", on_path(path, exchange.query.get("username")), emit=emit)
    if not exchange.has_begun:
        await begin(**{"content-length": "0"})
    await exchange.end()


async def _upload(exchange: Exchange) -> None:
    blocks, size = exchange.blocks(), exchange.number("content-length")
    if (encoding := exchange.headers.get("content-encoding", "identity").lower()) == "gzip":
        blocks, size = unzipped(blocks), None
    elif encoding != "identity":
        raise Failure(415, "The only Content-Encoding is gzip.")
    kind = exchange.headers.get("content-type", "")
    if not kind.lower().startswith("multipart/form-data"):
        await exchange.reply(200, [await _write(exchange, _named(exchange), blocks, size)])
        return
    written: list[dict[str, Any]] = []
    only_path = exchange.query.get("path")
    async for name, content in Form(kind, blocks).files():
        if len(written) >= (most := 1 if only_path else _MAX_FILES):
            raise Failure(400, f"This request may hold at most {most} files. So many were written.")
        written.append(await _write(exchange, only_path or name, content))
    if not written:
        raise Failure(400, "The form holds no file.")
    await exchange.reply(200, written)


async def _write(exchange: Exchange, path: Any, content: Blocks, size: int | None = None) -> dict[str, Any]:
    headers = exchange.headers.items()
    metadata = {name.removeprefix(_METADATA): value for name, value in headers if name.startswith(_METADATA)}
    parameters = on_path(path, exchange.query.get("username")) | {"metadata": metadata, "size": size}
    whole = decoded(await exchange.call_inside("file.write", parameters, upload=content))
    return {"name": posixpath.basename(whole), "path": whole, "type": "file", "metadata": metadata}
