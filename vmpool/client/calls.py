"""The client's methods, each written once. `Client` and `AsyncClient` differ only in how they wait."""

import codecs
import os
import posixpath
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from vmpool import limits
from vmpool.client import results, wire
from vmpool.client.call import Call, raw, void
from vmpool.client.results import CellResult, CommandResult, FileEvent, FileInfo, JobOutput
from vmpool.errors import BadRequest

OnOutput = Callable[[str, str], object]
"""Gets the stream's name, `stdout` or `stderr`, and the text."""
GuestPath = str | bytes | os.PathLike[str]
Info = dict[str, Any]


class SandboxAddress:
    def __init__(self, sandbox_id: str) -> None:
        self.id = sandbox_id


class SandboxState(SandboxAddress):
    def __init__(self, info: Info) -> None:
        super().__init__(info["id"])
        self.runtime: str = info["runtime"]
        self.pool: str = info["pool"]
        self.tenant: str = info["tenant"]
        self.labels: dict[str, str] = info["labels"]
        self.created_at: float = info["created_at"]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} on {self.runtime}>"


class JobState:
    def __init__(self, sandbox_id: str, info: Info) -> None:
        self.id: int = info["number"]
        self.kind: str = info["kind"]
        self.summary: str = info["summary"]
        self.pid: int | None = info["pid"]
        self.running: bool = info["running"]
        """As of the last read."""
        self._address = {"sandbox": sandbox_id, "job": self.id}
        self._offset = 0

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}: {self.summary!r}>"


def _path(path: GuestPath | None) -> object:
    if isinstance(path, os.PathLike):
        path = os.fspath(path)
    try:
        return path.encode(errors="surrogateescape") if isinstance(path, str) else path
    except UnicodeEncodeError as error:
        raise BadRequest(f"Bad path: {error}.") from None


def _streamed(
    method: str, parameters: Info, parse: Callable[[Any], Any], on_output: OnOutput | None
) -> Call[Any]:
    """Decodes each stream as a whole, so that a character split between two chunks survives."""
    if not on_output:
        return Call(method, parameters, parse)
    decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}

    def on_event(stream: str, data: bytes) -> object:
        text = decoders[stream].decode(data, final=not data)
        return on_output(stream, text) if text else None

    return Call(method, {**parameters, "stream": True}, parse, on_event, [(name, b"") for name in decoders])


def status(_: object) -> Call[dict[str, Any]]:
    """The daemon's pools, and the number of the caller's sandboxes."""
    return raw("status")


def create(
    _: object,
    pool: str | None = None,
    *,
    env: dict[str, str] | None = None,
    labels: dict[str, str] | None = None,
    idle_timeout_s: float | None = None,
    max_lifetime_s: float | None = None,
    allow: list[str] | None = None,
) -> Call[Info]:
    """Claims a fresh sandbox. As a context manager it is killed on exit."""
    times = {"idle_timeout_s": idle_timeout_s, "max_lifetime_s": max_lifetime_s}
    return raw("create", pool=pool, env=env, labels=labels, allow=allow, **times)


def get(_: object, sandbox_id: str) -> Call[Info]:
    return raw("get", sandbox=sandbox_id)


def _cell(fields: Info) -> CellResult:
    return CellResult(results.with_error(fields))


def run_once(
    _: object,
    code: str,
    language: str = "python",
    *,
    pool: str | None = None,
    env: dict[str, str] | None = None,
    timeout_s: float | None = None,
    on_output: OnOutput | None = None,
    max_output_bytes: int | None = None,
) -> Call[CellResult]:
    """Runs a cell in a sandbox that is used once."""
    parameters = {"code": code, "language": language, "pool": pool, "env": env, "timeout_s": timeout_s}
    return _streamed("run_code", {**parameters, "max_output_bytes": max_output_bytes}, _cell, on_output)


def run_code(
    box: SandboxAddress,
    code: str,
    language: str = "python",
    *,
    context: str | None = None,
    env: dict[str, str] | None = None,
    timeout_s: float | None = None,
    on_output: OnOutput | None = None,
    max_output_bytes: int | None = None,
) -> Call[CellResult]:
    """Runs a cell. Variables last from one to the next, apart for each `context` and language."""
    parameters = {"sandbox": box.id, "code": code, "language": language, "context": context, "env": env}
    bounds = {"timeout_s": timeout_s, "max_output_bytes": max_output_bytes}
    return _streamed("run_code", {**parameters, **bounds}, _cell, on_output)


def run_command(
    box: SandboxAddress,
    command: str,
    *,
    cwd: GuestPath | None = None,
    env: dict[str, str] | None = None,
    stdin: str | bytes | None = None,
    user: str | None = None,
    timeout_s: float | None = None,
    on_output: OnOutput | None = None,
    max_output_bytes: int | None = None,
) -> Call[CommandResult]:
    """Runs a script in a new bash, and returns when that exits."""
    parameters = {"sandbox": box.id, "command": command, "cwd": _path(cwd), "env": env, "stdin": stdin}
    more = {"user": user, "timeout_s": timeout_s, "max_output_bytes": max_output_bytes}
    return _streamed("run_command", {**parameters, **more}, CommandResult, on_output)


def start(
    box: SandboxAddress,
    command: str,
    *,
    cwd: GuestPath | None = None,
    env: dict[str, str] | None = None,
    user: str | None = None,
    stdin: bool = False,
    terminal: tuple[int, int] | None = None,
    timeout_s: float | None = None,
) -> Call[Info]:
    """Starts a command in the background. `stdin` lets it be fed; `terminal` is (columns, rows)."""
    parameters = {"command": command, "cwd": _path(cwd), "env": env, "user": user, "timeout_s": timeout_s}
    return raw(
        "run_command", sandbox=box.id, background=True, open_stdin=stdin, terminal=terminal, **parameters
    )


def start_code(
    box: SandboxAddress,
    code: str,
    language: str = "python",
    *,
    context: str | None = None,
    env: dict[str, str] | None = None,
    timeout_s: float | None = None,
) -> Call[Info]:
    """Starts a cell in the background. Later cells of its context wait for it."""
    parameters = {"code": code, "language": language, "context": context, "env": env, "timeout_s": timeout_s}
    return raw("run_code", sandbox=box.id, background=True, **parameters)


def close_context(box: SandboxAddress, context: str, language: str = "python") -> Call[None]:
    """Ends a context's interpreter. The next cell there starts afresh."""
    return void("context.close", sandbox=box.id, context=context, language=language)


def extend(box: SandboxAddress, seconds: float) -> Call[None]:
    """Makes the sandbox last at least this much longer, used or not."""
    return void("extend", sandbox=box.id, seconds=seconds)


def kill(box: SandboxAddress) -> Call[None]:
    """Destroys the sandbox. Doing so again is harmless."""
    return void("kill", sandbox=box.id)


def _on_path(box: SandboxAddress, path: GuestPath, user: str | None, **more: object) -> Info:
    return {"sandbox": box.id, "path": _path(path), "user": user, **more}


def read_file(
    box: SandboxAddress,
    path: GuestPath,
    *,
    offset: int = 0,
    length: int | None = None,
    user: str | None = None,
    timeout_s: float | None = None,
) -> Call[bytes]:
    blocks: list[bytes] = []
    part = {"offset": offset, "length": length, "max_bytes": limits.MAX_READ_BYTES}
    parameters = _on_path(box, path, user, timeout_s=timeout_s, **part)
    return Call("file.read", parameters, lambda _: b"".join(blocks), lambda _, data: blocks.append(data))


def download(
    box: SandboxAddress,
    path: GuestPath,
    target: BinaryIO,
    *,
    user: str | None = None,
    timeout_s: float | None = None,
) -> Call[None]:
    """Streams a file into `target`, which is open for writing bytes."""
    parameters = _on_path(box, path, user, timeout_s=timeout_s)
    return Call("file.read", parameters, lambda _: None, lambda _, data: target.write(data))


def _blocks(content: bytes | BinaryIO) -> Iterator[bytes]:
    if isinstance(content, bytes):
        for start in range(0, len(content), wire.BLOCK_BYTES):
            yield content[start : start + wire.BLOCK_BYTES]
        return
    while block := content.read(wire.BLOCK_BYTES):
        if not isinstance(block, bytes):
            raise BadRequest("Bad content: open the file in binary mode.")
        yield block


def _remaining_bytes(content: bytes | BinaryIO) -> int | None:
    try:
        return (
            len(content)
            if isinstance(content, bytes)
            else max(0, os.fstat(content.fileno()).st_size - content.tell())
        )
    except (OSError, AttributeError):
        return None


def write_file(
    box: SandboxAddress,
    path: GuestPath,
    content: bytes | str | BinaryIO,
    *,
    mode: int | None = None,
    user: str | None = None,
    timeout_s: float | None = None,
) -> Call[None]:
    """Replaces a file whole or not at all, and makes its directories. An open file is streamed."""
    if isinstance(content, str):
        content = content.encode(errors="surrogateescape")
    elif isinstance(content, bytearray | memoryview):
        content = bytes(content)
    elif not isinstance(content, bytes) and not hasattr(content, "read"):
        raise BadRequest("Bad content: it must be bytes, text, or a file that is open for reading bytes.")
    parameters = _on_path(box, path, user, mode=mode, size=_remaining_bytes(content), timeout_s=timeout_s)
    return Call("file.write", parameters, lambda _: None, upload=_blocks(content))


def list_files(
    box: SandboxAddress,
    path: GuestPath = ".",
    *,
    recursive: bool = False,
    limit: int | None = None,
    user: str | None = None,
    timeout_s: float | None = None,
) -> Call[list[FileInfo]]:
    """Lists a directory by name, depth first. With `limit`, it stops after that many entries."""
    entries: list[Any] = []

    def parse(reply: Info) -> list[FileInfo]:
        return [results.file_info(posixpath.join(reply["path"], entry[0]), entry) for entry in entries]

    parameters = _on_path(box, path, user, recursive=recursive, first=limit, timeout_s=timeout_s)
    return Call("file.list", parameters, parse, lambda _, batch: entries.extend(batch))


def stat(box: SandboxAddress, path: GuestPath, *, user: str | None = None) -> Call[FileInfo]:
    return Call("file.stat", _on_path(box, path, user), lambda reply: results.file_info(*reply))


def make_directory(box: SandboxAddress, path: GuestPath, *, user: str | None = None) -> Call[None]:
    """Makes a directory and its parents. It may exist already."""
    return void("file.make_directory", **_on_path(box, path, user))


def make_symlink(
    box: SandboxAddress, path: GuestPath, target: GuestPath, *, user: str | None = None
) -> Call[None]:
    return void("file.make_symlink", **_on_path(box, path, user, target=_path(target)))


def move(
    box: SandboxAddress, path: GuestPath, destination: GuestPath, *, user: str | None = None
) -> Call[None]:
    return void("file.move", **_on_path(box, path, user, destination=_path(destination)))


def remove(
    box: SandboxAddress, path: GuestPath, *, recursive: bool = False, user: str | None = None
) -> Call[None]:
    return void("file.remove", **_on_path(box, path, user, recursive=recursive))


def watch(
    box: SandboxAddress, path: GuestPath = ".", *, recursive: bool = False, user: str | None = None
) -> Call[Info]:
    """Starts recording a directory's changes."""
    return raw("file.watch", **_on_path(box, path, user, recursive=recursive))


def _job_output(job: JobState) -> Callable[[Info], JobOutput]:
    def parse(fields: Info) -> JobOutput:
        job.running = fields["running"]
        return results.job_output(fields)

    return parse


def read_job(
    job: JobState, offset: int = 0, *, wait_s: float = 0, max_output_bytes: int | None = None
) -> Call[JobOutput]:
    """Gives the output from `offset` on. If there is none yet, it waits up to `wait_s` for some."""
    parameters = {
        "offset": offset,
        "wait_s": wait_s,
        "until_output": True,
        "max_output_bytes": max_output_bytes,
    }
    return Call("job.read", {**job._address, **parameters}, _job_output(job))


def wait_for_job(
    job: JobState,
    timeout_s: float | None = None,
    *,
    offset: int = 0,
    on_output: OnOutput | None = None,
    max_output_bytes: int | None = None,
) -> Call[JobOutput]:
    """Waits for the job's end. After `timeout_s` it returns with `running` set, and the job goes on."""
    parameters = {**job._address, "offset": offset, "wait_s": timeout_s, "max_output_bytes": max_output_bytes}
    return _streamed("job.read", parameters, _job_output(job), on_output)


def write_to_job(job: JobState, data: str | bytes, *, close: bool = False) -> Call[None]:
    """Feeds the job's input or terminal. `close` then ends its input."""
    return void("job.write", **job._address, data=data, close=close)


def signal_job(job: JobState, number: int) -> Call[None]:
    """Sends a signal to each of the job's processes."""
    return void("job.signal", **job._address, signal=int(number))


def resize_job(job: JobState, columns: int, rows: int) -> Call[None]:
    return void("job.resize", **job._address, columns=columns, rows=rows)


def stop_job(job: JobState) -> Call[None]:
    """Ends a command's whole process tree, interrupts a cell, or ends a watch."""
    return void("job.stop", **job._address)


def read_events(job: JobState, wait_s: float = 0) -> Call[list[FileEvent]]:
    """Gives the changes since the last read. If there are none yet, it waits up to `wait_s` for some."""

    def parse(fields: Info) -> list[FileEvent]:
        job._offset = fields["offset"]
        events = [["overflow", b""]] * fields["truncated"] + fields["events"]
        return [FileEvent({"kind": kind, "name": results.name_text(name)}) for kind, name in events]

    parameters = {"offset": job._offset, "wait_s": wait_s, "until_output": True, "stream": True}
    return Call("job.read", {**job._address, **parameters}, parse)
