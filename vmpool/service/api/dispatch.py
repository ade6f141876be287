"""The service's methods by name, which is how every front calls it, and who may call each."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Literal, NamedTuple

from vmpool import metrics, traces
from vmpool.errors import BadRequest, HostError, NotAllowed, VmpoolError, call_lost
from vmpool.service import call_records, execution, files, following, managing, operating, requests, sampling
from vmpool.service.caller import Caller
from vmpool.service.api.context import Context
from vmpool.text import printable


class Method(NamedTuple):
    request: type[requests.Request]
    handler: Callable[[Context, Any], Awaitable[Any]]
    who: Literal["anybody", "tenant", "admin"] = "anybody"
    """`tenant` keeps out tokens for one sandbox or label, which could else undo their maker's limits."""
    repeatable: bool = True
    """Whether it is harmless to repeat, or knows its earlier try by the call_id."""


_READS = {
    *("status", "get", "list", "usage", "samples", "tie", "snapshot.list", "snapshot.get", "token.list"),
    *("job.list", "process.list", "context.list", "watch.take"),
}
"""They are recorded only if they fail."""
_RELIEVES = {
    *("stop", "drain", "reload", "quarantine", "kill", "pause", "job.stop", "job.read"),
    *("url.revoke", "token.revoke", "token.revoke_minted", "snapshot.remove"),
}
"""They start no work, and are taken even when the audit log cannot be written."""


METHODS = {
    "stop": Method(requests.Stop, operating.stop, "admin", repeatable=False),
    "drain": Method(requests.Drain, operating.drain, "admin"),
    "reload": Method(requests.Request, operating.reload, "admin"),
    "quarantine": Method(requests.Quarantine, operating.quarantine, "admin"),
    "baseline": Method(requests.Baseline, operating.baseline, "admin"),
    "template.roll": Method(requests.Named, operating.roll, "admin"),
    "token.create": Method(requests.NewToken, operating.create_token, "admin", repeatable=False),
    "token.list": Method(requests.Request, operating.list_tokens, "admin"),
    "token.revoke": Method(requests.Named, operating.revoke_token, "admin", repeatable=False),
    "token.mint": Method(requests.Grant, operating.mint_token, "tenant"),
    "token.revoke_minted": Method(requests.OnToken, operating.revoke_minted_token, "tenant"),
    "status": Method(requests.Request, managing.status),
    "create": Method(requests.Create, managing.create),
    "get": Method(requests.OnSandbox, managing.get),
    "list": Method(requests.Filter, managing.list_all),
    "usage": Method(requests.Filter, managing.usage),
    "tie": Method(requests.OnSandbox, managing.tie),
    "extend": Method(requests.Extend, managing.extend, "tenant"),
    "term.set": Method(requests.SetTerm, managing.set_term, "tenant"),
    "connect": Method(requests.Connect, managing.connect),
    "samples": Method(requests.OnSandbox, sampling.samples),
    "kill": Method(requests.OnSandbox, managing.kill),
    "pause": Method(requests.OnSandbox, managing.pause),
    "resume": Method(requests.Resume, managing.resume),
    "fork": Method(requests.Fork, managing.fork),
    "snapshot": Method(requests.Snapshot, managing.snapshot, "tenant"),
    "snapshot.list": Method(requests.Request, managing.list_snapshots, "tenant"),
    "snapshot.get": Method(requests.Named, managing.get_snapshot, "tenant"),
    "snapshot.remove": Method(requests.Named, managing.remove_snapshot, "tenant", repeatable=False),
    "network.set": Method(requests.SetNetwork, managing.set_network, "tenant"),
    "url": Method(requests.OnPort, managing.url),
    "url.revoke": Method(requests.OnPort, managing.revoke_url),
    "run_code": Method(requests.RunCode, execution.run_code),
    "run_command": Method(requests.RunCommand, execution.run_command),
    "context.open": Method(requests.OpenContext, execution.open_context),
    "context.list": Method(requests.OnSandbox, execution.list_contexts),
    "context.restart": Method(requests.OnContext, execution.context_control("context.restart")),
    "context.close": Method(requests.OnContext, execution.context_control("context.close")),
    "process.start": Method(requests.StartProcess, following.start_process, repeatable=False),
    "process.follow": Method(requests.OnJob, following.follow_process, repeatable=False),
    "process.list": Method(requests.OnSandbox, following.list_processes, repeatable=False),
    "watch.follow": Method(requests.Watch, following.follow_watch, repeatable=False),
    "watch.take": Method(requests.OnJob, following.take_events),
    "job.list": Method(requests.OnSandbox, execution.list_jobs),
    "job.read": Method(requests.ReadJob, execution.read_job),
    "job.stop": Method(requests.OnJob, execution.job_control("job.stop")),
    "job.signal": Method(requests.SignalJob, execution.job_control("job.signal")),
    "job.write": Method(requests.WriteJob, execution.job_control("job.write")),
    "job.resize": Method(requests.ResizeJob, execution.job_control("job.resize")),
    "file.read": Method(requests.ReadFile, files.read),
    "file.write": Method(requests.WriteFile, files.write),
    "file.stat": Method(requests.OnPath, files.stat),
    "file.list": Method(requests.ListFiles, files.list_entries),
    "file.watch": Method(requests.Watch, files.watch),
    "file.make_directory": Method(requests.MakeDirectory, files.change("file.make_directory")),
    "file.make_symlink": Method(requests.MakeSymlink, files.change("file.make_symlink")),
    "file.move": Method(requests.Move, files.change("file.move")),
    "file.remove": Method(requests.Recursive, files.change("file.remove")),
}


async def call(context: Context, name: str, parameters: Any) -> Any:
    if not (method := METHODS.get(name)):
        raise BadRequest(f"The daemon does not know `{printable(name, 40)}`. Upgrade it and restart it.")
    caller, service = context.caller, context.service
    if not context.via:
        asyncio.get_running_loop().call_soon(_count_call, caller.tenant)
    try:
        with traces.span(name, context.trace, tenant=caller.tenant):
            service.check_is_serving()
            # Before anything is recorded, so that the rate also bounds a tenant's share of the log.
            if not (context.is_counted or context.via):
                service.access.check_rate(caller)
            if service.peers and isinstance(parameters, dict):
                here = partial(_recorded, context, name, method)
                return await service.peers.route(context, name, parameters, here)
            return await _recorded(context, name, method, parameters)
    except Exception as error:
        if context.via:
            raise
        kind = type(error).__name__ if isinstance(error, VmpoolError) else "Bug"
        metrics.CALL_FAILURES.labels(kind, getattr(error, "reason", "") if kind != "Bug" else "").inc()
        raise


def _count_call(tenant: str) -> None:
    metrics.TENANT_CALLS.labels(metrics.tenant_label(tenant)).inc()


async def _recorded(context: Context, name: str, method: Method, parameters: Any) -> Any:
    def note_result(outcome: dict[str, Any]) -> None:
        ms = round(1000 * (time.monotonic() - began), 1)
        audit.add("result", **who, method=name, sandbox=sandbox, **outcome, ms=ms)

    caller, service, audit = context.caller, context.service, context.service.audit
    who, began = call_records.who(context), time.monotonic()
    named = parameters.get("sandbox") if isinstance(parameters, dict) else None
    sandbox = named[:64] if isinstance(named, str) else None
    try:
        _check_rights(caller, name, method)
        if context.call_id.is_repeat and not method.repeatable:
            raise call_lost("The connection broke")
        request = requests.parse(method.request, parameters)
        if sandbox:
            traces.annotate(sandbox=sandbox)
        if audit.enabled and name not in _READS:
            _note_call(context, name, request, who)
        # A token is watched by the node that took it, and a key by the node that has its sandbox.
        if caller.token is None or (context.via and not caller.by_key):
            result = await method.handler(context, request)
        else:
            async with service.access.while_valid(caller.token):
                result = await method.handler(context, request)
    except BaseException as error:
        note_result(call_records.of_error(error))
        raise
    if name not in _READS:
        context.after_reply(lambda: note_result(call_records.of_result(result)))
    return result


def _note_call(context: Context, name: str, request: requests.Request, who: dict[str, Any]) -> None:
    audit, is_repeat = context.service.audit, context.call_id.is_repeat
    fields = call_records.of_request(request, context.service.config.now.audit.record_code)
    add = audit.add if name in _RELIEVES else audit.add_before_work
    try:
        add("call", **who, method=name, **fields, repeat=is_repeat or None)
    except HostError as error:
        raise (call_lost(str(error).rstrip(".")) if is_repeat else error) from None


def _check_rights(caller: Caller, name: str, method: Method) -> None:
    if caller.metrics_only:
        raise NotAllowed("This token may only read /metrics.")
    if method.who == "admin" and not caller.admin:
        raise NotAllowed(f"Only root or an admin token may call `{name}`.")
    if method.who == "tenant" and caller.is_scoped:
        raise NotAllowed(f"A token for one sandbox or label may not call `{name}`.")
