"""The client's methods, each written once. `Client` and `AsyncClient` differ only in how they wait."""

import codecs
import os
from collections.abc import Callable
from typing import Any

from vmpool.client import results
from vmpool.client.call import Call, raw, void
from vmpool.client.results import CellResult, CommandResult, SnapshotInfo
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
        self.versions: dict[str, str] = info["versions"]
        """Of its runtime, its agent and under Firecracker its kernel, and the date of its image."""
        self.pool: str = info["pool"]
        self.node: str | None = info["node"]
        """None on a single host."""
        self.tenant: str = info["tenant"]
        self.labels: dict[str, str] = info["labels"]
        self.created_at: float = info["created_at"]
        self.paused: bool = info["paused"]
        """As of the call that gave this object."""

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


def guest_path(path: GuestPath | None) -> object:
    if isinstance(path, os.PathLike):
        # A Path that was made on Windows has backslashes, and the sandbox is Linux.
        path = os.fsdecode(path).replace(os.sep, "/")
    try:
        return path.encode(errors="surrogateescape") if isinstance(path, str) else path
    except UnicodeEncodeError as error:
        raise BadRequest(f"Bad path: {error}.") from None


def streamed(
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
    deny: list[str] | None = None,
    snapshot: str | None = None,
    from_disk: bool = False,
) -> Call[Info]:
    """Claims a fresh sandbox. As a context manager it is killed on exit. See `set_network` for the rules."""
    times = {"idle_timeout_s": idle_timeout_s, "max_lifetime_s": max_lifetime_s}
    saved = {"snapshot": snapshot, "from_disk": from_disk or None}
    return raw("create", pool=pool, env=env, labels=labels, allow=allow, deny=deny, **times, **saved)


def get(_: object, sandbox_id: str) -> Call[Info]:
    return raw("get", sandbox=sandbox_id)


def create_token(
    _: object,
    *,
    sandbox: str | None = None,
    labels: dict[str, str] | None = None,
    pools: list[str] | None = None,
    ttl_s: float | None = None,
) -> Call[str]:
    """A token for an end user, to one sandbox or to those with these labels. By default it lasts 900 s."""
    return raw("token.mint", sandbox=sandbox, labels=labels, pools=pools, ttl_s=ttl_s)


def revoke_token(_: object, token: str) -> Call[None]:
    """Ends a token from `create_token`, and its running calls. Doing so again is harmless."""
    return void("token.revoke_minted", token=token)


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
    allow: list[str] | None = None,
    deny: list[str] | None = None,
) -> Call[CellResult]:
    """Runs a cell in a sandbox that is used once."""
    parameters = {"code": code, "language": language, "pool": pool, "env": env, "timeout_s": timeout_s}
    more = {"max_output_bytes": max_output_bytes, "allow": allow, "deny": deny}
    return streamed("run_code", {**parameters, **more}, _cell, on_output)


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
    return streamed("run_code", {**parameters, **bounds}, _cell, on_output)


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
    parameters = {"sandbox": box.id, "command": command, "cwd": guest_path(cwd), "env": env, "stdin": stdin}
    more = {"user": user, "timeout_s": timeout_s, "max_output_bytes": max_output_bytes}
    return streamed("run_command", {**parameters, **more}, CommandResult, on_output)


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
    parameters = {
        "command": command,
        "cwd": guest_path(cwd),
        "env": env,
        "user": user,
        "timeout_s": timeout_s,
    }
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


def set_network(
    box: SandboxAddress, allow: list[str] | None = None, *, deny: list[str] | None = None
) -> Call[None]:
    """Replaces the sandbox's rules, and cuts the connections that they forbid.

    `allow` of None is all that the pool allows, and `[]` is no network.
    """
    return void("network.set", sandbox=box.id, allow=allow, deny=deny)


def url(box: SandboxAddress, port: int) -> Call[str]:
    """An unguessable URL to a server in the sandbox. Whoever has it can reach that server."""
    return raw("url", sandbox=box.id, port=port)


def revoke_url(box: SandboxAddress, port: int) -> Call[None]:
    """Ends the port's URL and its open connections. `url` then gives a new one."""
    return void("url.revoke", sandbox=box.id, port=port)


def pause(box: SandboxAddress) -> Call[None]:
    """Moves the sandbox to disk, until its next call."""
    return void("pause", sandbox=box.id)


def resume(box: SandboxAddress, *, from_disk: bool = False) -> Call[None]:
    """With `from_disk`, a paused microVM boots with its files, and loses its variables and processes."""
    return void("resume", sandbox=box.id, from_disk=from_disk)


def snapshot(box: SandboxAddress, name: str) -> Call[SnapshotInfo]:
    """Saves the sandbox as it is now, for `create(snapshot=name)`. The sandbox goes on."""
    return Call("snapshot", {"sandbox": box.id, "name": name}, SnapshotInfo)


def list_snapshots(_: object) -> Call[list[SnapshotInfo]]:
    return Call("snapshot.list", {}, lambda found: [SnapshotInfo(fields) for fields in found])


def get_snapshot(_: object, name: str) -> Call[SnapshotInfo]:
    return Call("snapshot.get", {"name": name}, SnapshotInfo)


def remove_snapshot(_: object, name: str) -> Call[None]:
    """Sandboxes that were created from it go on."""
    return void("snapshot.remove", name=name)


def extend(box: SandboxAddress, seconds: float) -> Call[None]:
    """Makes the sandbox last at least this much longer, used or not."""
    return void("extend", sandbox=box.id, seconds=seconds)


def kill(box: SandboxAddress) -> Call[None]:
    """Destroys the sandbox. Doing so again is harmless."""
    return void("kill", sandbox=box.id)
