"""Describes each of the client's calls once, for both `Client` and `AsyncClient`.

A function's arguments and docstring become those of the public method.
Its first argument is the method's `self`.
"""

import codecs
import os
from collections.abc import Callable, Mapping
from typing import Any

from vmpool.client import results
from vmpool.client.call import Call, raw, void
from vmpool.client.results import CellResult, CommandResult, SnapshotInfo
from vmpool.errors import BadRequest

OnOutput = Callable[[str, str], object]
"""This callback gets the stream's name, `stdout` or `stderr`, and a piece of its text."""
GuestPath = str | bytes | os.PathLike[str]
Files = Mapping[GuestPath, str | bytes] | Mapping[str, str | bytes]
Info = dict[str, Any]


class SandboxAddress:
    """Names a sandbox, which is all that a call on it needs."""

    def __init__(self, sandbox_id: str) -> None:
        self.id: str = sandbox_id
        """This id names the sandbox, and `Client.get` finds it by that."""


class SandboxState(SandboxAddress):
    """Holds what the daemon said about a sandbox, for both kinds of client."""

    def __init__(self, info: Info) -> None:
        super().__init__(info["id"])
        self.runtime: str = info["runtime"]
        """The sandbox runs on this runtime: `firecracker` or `gvisor`."""
        self.versions: dict[str, str] = info["versions"]
        """These are the versions of its runtime, agent and guest kernel, and the date of its image."""
        self.pool: str = info["pool"]
        """The sandbox came from this pool."""
        self.template: str | None = info.get("template")
        """The sandbox started from this template. An older daemon does not say."""
        self.vcpus: int = info["vcpus"]
        """The sandbox has this many CPUs."""
        self.memory_mib: int = info["memory_mib"]
        """The sandbox has this much memory."""
        self.disk_mib: int = info["disk_mib"]
        """The sandbox may write this much."""
        self.volumes: dict[str, str] = info.get("volumes", {})
        """These are the names of its volumes, by their paths."""
        self.node: str | None = info["node"]
        """The sandbox lives on this node of a cluster. It is `None` on a single host."""
        self.tenant: str = info["tenant"]
        """This tenant owns the sandbox."""
        self.labels: dict[str, str] = info["labels"]
        """The sandbox was created with these labels."""
        self.created_at: float = info["created_at"]
        """The sandbox was created at this Unix time."""
        self.paused: bool = info["paused"]
        """This says whether the sandbox was paused when this object was made. It is not updated."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} on {self.runtime}>"


class JobState:
    """Holds what the daemon said about a job or a watch, for both kinds of client."""

    def __init__(self, sandbox_id: str, info: Info) -> None:
        self.id: int = info["number"]
        """This number names the job within its sandbox."""
        self.kind: str = info["kind"]
        """This is `command`, `cell` or `watch`."""
        self.summary: str = info["summary"]
        """This is the start of the job's command or code."""
        self.pid: int | None = info["pid"]
        """This is the id of the job's process in the sandbox, if it has one."""
        self.running: bool = info["running"]
        """This says whether the job was running at the last `read` or `wait`."""
        self._address = {"sandbox": sandbox_id, "job": self.id}
        self._offset = 0

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}: {self.summary!r}>"


def guest_path(path: GuestPath | None) -> object:
    """Converts a path to the bytes that the sandbox takes."""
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
    """Builds a call that passes its output to `on_output`, if there is one.

    Each stream has one decoder, so that a character split between two chunks survives.
    """
    if not on_output:
        return Call(method, parameters, parse)
    decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}

    def on_event(stream: str, data: bytes) -> object:
        text = decoders[stream].decode(data, final=not data)
        return on_output(stream, text) if text else None

    # An empty chunk flushes what a decoder still holds.
    closing_events = [(name, b"") for name in decoders]
    return Call(method, {**parameters, "stream": True}, parse, on_event, closing_events)


def status(_: object) -> Call[dict[str, Any]]:
    """Returns the daemon's version and pools, and the number of the caller's sandboxes."""
    return raw("status")


def create(
    _: object,
    pool: str | None = None,
    *,
    template: str | None = None,
    vcpus: int | None = None,
    memory_mib: int | None = None,
    disk_mib: int | None = None,
    volumes: Mapping[str, str] | None = None,
    env: dict[str, str] | None = None,
    labels: dict[str, str] | None = None,
    idle_timeout_s: float | None = None,
    max_lifetime_s: float | None = None,
    allow: list[str] | None = None,
    deny: list[str] | None = None,
    snapshot: str | None = None,
    from_disk: bool = False,
) -> Call[Info]:
    """Creates a sandbox, which lasts until it is killed. When it has been idle for long, it is paused.

    Args:
        pool: The pool to take it from. Leave it out for the default pool.
        template: Another template than the pool's own: one that your tenant built, or that the pool offers.
        vcpus: How many CPUs it has, at most the pool's `max_vcpus`.
        memory_mib: How much memory it has, at most the pool's `max_memory_mib`.
        disk_mib: How much it may write, at most the pool's `max_disk_mib`.
        volumes: The names of volumes to mount, read-only, by their paths in the sandbox.
        env: Environment variables for everything that runs in the sandbox.
        labels: Names and values of your own, by which `list` can find it.
        idle_timeout_s: How long it may go without a call or a busy job. The default and the maximum is the
            daemon's `limits.idle_timeout_s`.
        max_lifetime_s: When to destroy it, at most the daemon's `limits.max_lifetime_s`. Without this, it
            is paused at that limit.
        allow: Network rules that narrow the pool's. `None` is all that the pool allows, and `[]` is no
            network.
        deny: Rules for destinations to block.
        snapshot: The name of a snapshot to start from.
        from_disk: Boots a Firecracker snapshot with its files, and without its variables and processes.
    """
    return raw(
        "create",
        pool=pool,
        template=template,
        vcpus=vcpus,
        memory_mib=memory_mib,
        disk_mib=disk_mib,
        volumes=dict(volumes) if volumes else None,
        env=env,
        labels=labels,
        idle_timeout_s=idle_timeout_s,
        max_lifetime_s=max_lifetime_s,
        allow=allow,
        deny=deny,
        snapshot=snapshot,
        from_disk=from_disk or None,
    )


def get(_: object, sandbox_id: str) -> Call[Info]:
    """Returns the sandbox with this id, or raises `SandboxGone`. A paused sandbox stays paused."""
    return raw("get", sandbox=sandbox_id)


def list_sandboxes(tenant: str | None, labels: dict[str, str] | None) -> Call[list[Info]]:
    """Lists the sandboxes that the caller may reach."""
    return raw("list", tenant=tenant, labels=labels)


def create_token(
    _: object,
    *,
    sandbox: str | None = None,
    labels: dict[str, str] | None = None,
    pools: list[str] | None = None,
    ttl_s: float | None = None,
) -> Call[str]:
    """Creates a short-lived token for an end user, which has no more rights than the caller.

    Args:
        sandbox: The id of the one sandbox that the token may use.
        labels: The token may instead use and create sandboxes that have all of these labels.
        pools: The pools that the token may use.
        ttl_s: How long the token lasts. The default is 900 seconds.
    """
    return raw("token.mint", sandbox=sandbox, labels=labels, pools=pools, ttl_s=ttl_s)


def revoke_token(_: object, token: str) -> Call[None]:
    """Revokes a token from `create_token`, and ends its running calls. Doing so again is harmless."""
    return void("token.revoke_minted", token=token)


def as_file_list(files: Files | None) -> list[tuple[object, object]] | None:
    """Converts files by their paths to what the daemon takes."""
    if files is not None and not isinstance(files, Mapping):
        raise BadRequest("Bad files: it must map paths to their content.")
    return [(guest_path(path), data) for path, data in files.items()] if files else None


def _command(fields: Info) -> CommandResult:
    return CommandResult(results.with_usage(fields))


def run_once(
    _: object,
    code: str,
    language: str = "python",
    *,
    pool: str | None = None,
    files: Files | None = None,
    json: bool = False,
    labels: dict[str, str] | None = None,
    env: dict[str, str] | None = None,
    timeout_s: float | None = None,
    on_output: OnOutput | None = None,
    max_output_bytes: int | None = None,
    allow: list[str] | None = None,
    deny: list[str] | None = None,
) -> Call[CellResult]:
    """Runs a cell in a fresh sandbox, which is destroyed afterwards.

    Code that fails does not raise an exception here: see the result's `error`.

    Args:
        code: The source code to run.
        language: `python`, `javascript`, `typescript` or `bash`.
        pool: The pool to take the sandbox from. Leave it out for the default pool.
        files: Files to write first, by their paths.
        json: Also gives the last expression as plain data, in the result's `json`.
        labels: Labels for the sandbox, by which the audit log finds it.
        env: Environment variables for this call only.
        timeout_s: When to stop the work. The default is the daemon's `limits.timeout_s`.
        on_output: Called with the stream's name and each piece of text, as it arrives.
        max_output_bytes: How much of each stream the result keeps. The default is 8 MiB.
        allow: Network rules that narrow the pool's. `None` is all that the pool allows, and `[]` is no
            network.
        deny: Rules for destinations to block.
    """
    parameters = {
        "code": code,
        "language": language,
        "pool": pool,
        "files": as_file_list(files),
        "as_json": json or None,
        "labels": labels,
        "env": env,
        "timeout_s": timeout_s,
        "max_output_bytes": max_output_bytes,
        "allow": allow,
        "deny": deny,
    }
    return streamed("run_code", parameters, results.cell_parser(json), on_output)


def run_code(
    box: SandboxAddress,
    code: str,
    language: str = "python",
    *,
    context: str | None = None,
    json: bool = False,
    env: dict[str, str] | None = None,
    timeout_s: float | None = None,
    on_output: OnOutput | None = None,
    max_output_bytes: int | None = None,
) -> Call[CellResult]:
    """Runs a cell, as a notebook does, and keeps its variables for the next one.

    Code that fails does not raise an exception here: see the result's `error`.

    Args:
        code: The source code to run.
        language: `python`, `javascript`, `typescript` or `bash`.
        context: The name of a separate interpreter, which has its own variables.
        json: Also gives the last expression as plain data, in the result's `json`.
        env: Environment variables for this call only.
        timeout_s: When to stop the work. The default is the daemon's `limits.timeout_s`.
        on_output: Called with the stream's name and each piece of text, as it arrives.
        max_output_bytes: How much of each stream the result keeps. The default is 8 MiB.
    """
    parameters = {
        "sandbox": box.id,
        "code": code,
        "language": language,
        "context": context,
        "as_json": json or None,
        "env": env,
        "timeout_s": timeout_s,
        "max_output_bytes": max_output_bytes,
    }
    return streamed("run_code", parameters, results.cell_parser(json), on_output)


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
    """Runs a script in a new bash, and returns when that shell exits.

    A script that fails does not raise an exception here: see the result's `exit_code`.

    Args:
        command: The script to run.
        cwd: The directory to start in.
        env: Environment variables for this call only.
        stdin: The script's standard input, which is otherwise empty.
        user: The account to run as, such as `root`.
        timeout_s: When to stop the work. The default is the daemon's `limits.timeout_s`.
        on_output: Called with the stream's name and each piece of text, as it arrives.
        max_output_bytes: How much of each stream the result keeps. The default is 8 MiB.
    """
    parameters = {
        "sandbox": box.id,
        "command": command,
        "cwd": guest_path(cwd),
        "env": env,
        "stdin": stdin,
        "user": user,
        "timeout_s": timeout_s,
        "max_output_bytes": max_output_bytes,
    }
    return streamed("run_command", parameters, _command, on_output)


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
    """Starts a command in the background, and returns its job.

    Args:
        command: The script to run.
        cwd: The directory to start in.
        env: Environment variables for this job only.
        user: The account to run as, such as `root`.
        stdin: Keeps the standard input open for `Job.write`.
        terminal: Gives the job a terminal of this size, as `(columns, rows)`.
        timeout_s: When to stop the job. By default it has no time limit.
    """
    return raw(
        "run_command",
        sandbox=box.id,
        command=command,
        cwd=guest_path(cwd),
        env=env,
        user=user,
        open_stdin=stdin,
        terminal=terminal,
        timeout_s=timeout_s,
        background=True,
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
    """Starts a cell in the background, and returns its job.

    The arguments are those of `run_code`, but the default time-out is the daemon's `limits.max_timeout_s`.
    Later cells of the same context wait for this one.
    """
    return raw(
        "run_code",
        sandbox=box.id,
        code=code,
        language=language,
        context=context,
        env=env,
        timeout_s=timeout_s,
        background=True,
    )


def list_jobs(box: SandboxAddress) -> Call[list[Info]]:
    """Lists a sandbox's jobs without its watches, which the daemon also counts as jobs."""

    def without_watches(found: list[Info]) -> list[Info]:
        return [info for info in found if info["kind"] != "watch"]

    return Call("job.list", {"sandbox": box.id}, without_watches)


def close_context(box: SandboxAddress, context: str, language: str = "python") -> Call[None]:
    """Ends a context's interpreter. The next cell in that context starts with no variables."""
    return void("context.close", sandbox=box.id, context=context, language=language)


def set_network(
    box: SandboxAddress, allow: list[str] | None = None, *, deny: list[str] | None = None, reset: bool = False
) -> Call[None]:
    """Replaces the lists of network rules that you give, and cuts the connections that the new ones forbid.

    Args:
        allow: Network rules that narrow the pool's. `[]` is no network, and `None` keeps the sandbox's.
        deny: Rules for destinations to block. `None` keeps the sandbox's.
        reset: Starts from all that the pool allows, and not from the sandbox's own rules.
    """
    return void("network.set", sandbox=box.id, allow=allow, deny=deny, reset=reset or None)


def url(box: SandboxAddress, port: int) -> Call[str]:
    """Returns an unguessable URL for a port in the sandbox. Anyone who has the URL can reach that port."""
    return raw("url", sandbox=box.id, port=port)


def revoke_url(box: SandboxAddress, port: int) -> Call[None]:
    """Revokes a port's URL, and cuts its open connections. `url` then returns a new one."""
    return void("url.revoke", sandbox=box.id, port=port)


def fork(box: SandboxAddress, count: int) -> Call[list[Info]]:
    """Makes copies of a sandbox."""
    return raw("fork", sandbox=box.id, count=count)


def pause(box: SandboxAddress) -> Call[None]:
    """Saves the sandbox to disk and frees its memory. The next call that uses it resumes it."""
    return void("pause", sandbox=box.id)


def resume(box: SandboxAddress, *, from_disk: bool = False) -> Call[None]:
    """Resumes a paused sandbox now, without waiting for its next call.

    With `from_disk`, a microVM boots with its files, and loses its variables and processes.
    """
    return void("resume", sandbox=box.id, from_disk=from_disk)


def snapshot(box: SandboxAddress, name: str) -> Call[SnapshotInfo]:
    """Saves a copy of the sandbox under a name, for `create(snapshot=name)`. The sandbox keeps running."""
    return Call("snapshot", {"sandbox": box.id, "name": name}, SnapshotInfo)


def list_snapshots(_: object) -> Call[list[SnapshotInfo]]:
    """Lists the caller's named snapshots."""
    return Call("snapshot.list", {}, lambda found: [SnapshotInfo(fields) for fields in found])


def get_snapshot(_: object, name: str) -> Call[SnapshotInfo]:
    """Describes the snapshot with this name."""
    return Call("snapshot.get", {"name": name}, SnapshotInfo)


def remove_snapshot(_: object, name: str) -> Call[None]:
    """Deletes a named snapshot. Sandboxes that were created from it keep running."""
    return void("snapshot.remove", name=name)


def extend(box: SandboxAddress, seconds: float) -> Call[None]:
    """Keeps the sandbox for at least this many more seconds, even if it is idle."""
    return void("extend", sandbox=box.id, seconds=seconds)


def kill(box: SandboxAddress) -> Call[None]:
    """Destroys the sandbox with its files. Doing so again is harmless."""
    return void("kill", sandbox=box.id)


def leave(box: SandboxAddress) -> Call[None]:
    """Destroys the sandbox at the end of a `with` block, unless a user has paused it or it is evidence."""
    return void("kill", sandbox=box.id, spare_paused=True, spare_evidence=True)
