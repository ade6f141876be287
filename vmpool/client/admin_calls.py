"""Describes each call that the command line makes, with its parameters and its result.

A parameter that is None is not sent. This imports nothing slow, so that the commands start quickly.
"""

from typing import Any

from vmpool.client.call import Call, OnEvent, raw
from vmpool.rpc.admin_results import (
    JobProgress,
    ReloadResult,
    SandboxSummary,
    SandboxUsage,
    SnapshotSummary,
    StagedBackup,
    Status,
    TokenSummary,
)
from vmpool.rpc.results import CellResult, CommandResult

Variables = dict[str, str]
Rules = list[str]


# The daemon


def status() -> Call[Status]:
    """Describes the daemon and its pools."""
    return raw("status")


def reload() -> Call[ReloadResult]:
    """Makes the daemon read its configuration again."""
    return raw("reload")


def drain(wait_s: float, cancel: bool) -> Call[int]:
    """Stops or resumes taking new sandboxes, and returns how many still run after the wait."""
    return raw("drain", wait_s=wait_s, cancel=cancel)


def stop(pause: bool) -> Call[int]:
    """Stops the daemon, and returns its pid."""
    return raw("stop", pause=pause)


def restart() -> Call[None]:
    """Makes the daemon leave its sandboxes to a new one."""
    return raw("restart")


def stage_backup() -> Call[StagedBackup]:
    """Has the daemon fill a directory with every save, for as long as the connection lasts."""
    return raw("backup.stage")


def roll_template(name: str) -> Call[list[str]]:
    """Moves the pools of a rebuilt template over to it, and returns their names."""
    return raw("template.roll", name=name)


def prune() -> Call[int]:
    """Deletes the daemon's caches, and returns how many bytes they took."""
    return raw("prune")


def baseline(name: str, relearn: bool) -> Call[dict[str, Any]]:
    """Returns what is usual for a template. With `relearn`, that is forgotten first."""
    return raw("baseline", name=name, relearn=relearn)


# Sandboxes


def create(
    *,
    pool: str | None = None,
    snapshot: str | None = None,
    template: str | None = None,
    vcpus: int | None = None,
    memory_mib: int | None = None,
    disk_mib: int | None = None,
    volumes: Variables | None = None,
    env: Variables | None = None,
    labels: Variables | None = None,
    idle_timeout_s: float | None = None,
    max_lifetime_s: float | None = None,
    allow: Rules | None = None,
    deny: Rules | None = None,
    from_disk: bool | None = None,
    accept_old_runtime: bool | None = None,
    tied: bool | None = None,
) -> Call[SandboxSummary]:
    """Creates a sandbox. One that is `tied` ends with the connection."""
    return raw(
        "create",
        pool=pool,
        snapshot=snapshot,
        template=template,
        vcpus=vcpus,
        memory_mib=memory_mib,
        disk_mib=disk_mib,
        volumes=volumes,
        env=env,
        labels=labels,
        idle_timeout_s=idle_timeout_s,
        max_lifetime_s=max_lifetime_s,
        allow=allow,
        deny=deny,
        from_disk=from_disk,
        accept_old_runtime=accept_old_runtime,
        tied=tied,
    )


def get(sandbox: str) -> Call[SandboxSummary]:
    """Describes a sandbox."""
    return raw("get", sandbox=sandbox)


def list_sandboxes(tenant: str | None = None, labels: Variables | None = None) -> Call[list[SandboxSummary]]:
    """Describes the sandboxes that match."""
    return raw("list", tenant=tenant, labels=labels)


def usage(tenant: str | None = None, labels: Variables | None = None) -> Call[list[SandboxUsage]]:
    """Describes the running sandboxes that match, with their use of memory and CPU."""
    return raw("usage", tenant=tenant, labels=labels)


def kill(sandbox: str, spare_evidence: bool | None = None) -> Call[bool]:
    """Ends a sandbox, and returns whether this call ended it."""
    return raw("kill", sandbox=sandbox, spare_evidence=spare_evidence)


def pause(sandbox: str) -> Call[bool]:
    """Moves a sandbox to disk, and returns False if it was paused already."""
    return raw("pause", sandbox=sandbox)


def resume(sandbox: str, from_disk: bool | None = None, accept_old_runtime: bool | None = None) -> Call[None]:
    """Brings a paused sandbox back."""
    return raw("resume", sandbox=sandbox, from_disk=from_disk, accept_old_runtime=accept_old_runtime)


def fork(sandbox: str, count: int) -> Call[list[SandboxSummary]]:
    """Copies a sandbox, and describes the copies."""
    return raw("fork", sandbox=sandbox, count=count)


def url(sandbox: str, port: int) -> Call[str]:
    """Returns a private URL to a port of a sandbox."""
    return raw("url", sandbox=sandbox, port=port)


def revoke_url(sandbox: str, port: int) -> Call[None]:
    """Ends a port's URL and its connections."""
    return raw("url.revoke", sandbox=sandbox, port=port)


def quarantine(
    sandboxes: list[str] | None, reason: str, tenant: str | None = None, labels: Variables | None = None
) -> Call[dict[str, str | None]]:
    """Quarantines sandboxes, and maps the id of each to why it could not be saved, or to None."""
    return raw("quarantine", sandboxes=sandboxes, reason=reason, tenant=tenant, labels=labels)


# Snapshots


def snapshot(sandbox: str, name: str) -> Call[SnapshotSummary]:
    """Saves a sandbox under a name."""
    return raw("snapshot", sandbox=sandbox, name=name)


def list_snapshots() -> Call[list[SnapshotSummary]]:
    """Describes the snapshots."""
    return raw("snapshot.list")


def get_snapshot(name: str) -> Call[SnapshotSummary]:
    """Describes a snapshot."""
    return raw("snapshot.get", name=name)


def remove_snapshot(name: str) -> Call[None]:
    """Deletes a snapshot."""
    return raw("snapshot.remove", name=name)


# Tokens


def create_token(
    name: str,
    *,
    tenant: str | None,
    pools: list[str] | None,
    ttl_s: float | None,
    sandbox: str | None,
    labels: Variables | None,
    may_list: bool,
    may_build: bool,
    admin: bool,
    metrics_only: bool,
) -> Call[str]:
    """Makes a named token, and returns its text."""
    return raw(
        "token.create",
        name=name,
        tenant=tenant,
        pools=pools,
        ttl_s=ttl_s,
        sandbox=sandbox,
        labels=labels,
        may_list=may_list,
        may_build=may_build or None,
        admin=admin,
        metrics_only=metrics_only,
    )


def list_tokens() -> Call[list[TokenSummary]]:
    """Describes the tokens."""
    return raw("token.list")


def revoke_token(name: str) -> Call[None]:
    """Revokes a named token, and those that it minted."""
    return raw("token.revoke", name=name)


# Work whose output is passed on as it comes


def stream_cell(
    on_output: OnEvent,
    *,
    code: bytes,
    max_output_bytes: int,
    language: str | None = None,
    pool: str | None = None,
    allow: Rules | None = None,
    deny: Rules | None = None,
    env: Variables | None = None,
    timeout_s: float | None = None,
) -> Call[CellResult]:
    """Runs a cell in a fresh sandbox."""
    parameters = {
        "code": code,
        "max_output_bytes": max_output_bytes,
        "language": language,
        "pool": pool,
        "allow": allow,
        "deny": deny,
        "env": env,
        "timeout_s": timeout_s,
        "stream": True,
    }
    return Call("run_code", parameters, lambda result: result, on_output)


def stream_command(
    on_output: OnEvent,
    *,
    sandbox: str,
    command: str | bytes,
    max_output_bytes: int,
    stdin: bytes | None = None,
    cwd: str | None = None,
    user: str | None = None,
    env: Variables | None = None,
    timeout_s: float | None = None,
) -> Call[CommandResult]:
    """Runs a command in a sandbox."""
    parameters = {
        "sandbox": sandbox,
        "command": command,
        "max_output_bytes": max_output_bytes,
        "stdin": stdin,
        "cwd": cwd,
        "user": user,
        "env": env,
        "timeout_s": timeout_s,
        "stream": True,
    }
    return Call("run_command", parameters, lambda result: result, on_output)


def stream_job(
    on_output: OnEvent, *, sandbox: str, job: int, offset: int, max_output_bytes: int
) -> Call[JobProgress]:
    """Reads a job's output from `offset` on."""
    parameters = {
        "sandbox": sandbox,
        "job": job,
        "offset": offset,
        "max_output_bytes": max_output_bytes,
        "stream": True,
    }
    return Call("job.read", parameters, lambda result: result, on_output)


# The audit log


def find_in_audit(labels: Variables | None, tenant: str | None, most: int) -> Call[list[dict[str, Any]]]:
    """Returns each node's summaries of the sandboxes that a filter selects."""
    return raw("audit.find", labels=labels, tenant=tenant, most=most)


def read_audit(sandbox: str) -> Call[list[dict[str, Any]]]:
    """Returns each node's records of a sandbox."""
    return raw("audit.read", sandbox=sandbox)
