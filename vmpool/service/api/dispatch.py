"""Takes every call of every front: checks it, routes it, records it, and runs its handler."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from types import MethodType
from typing import Any, Protocol

from vmpool import ids, metrics, traces
from vmpool.errors import AtCapacity, BadRequest, HostError, NotAllowed, SandboxGone, VmpoolError, call_lost
from vmpool.rpc import requests
from vmpool.service.api import call_records
from vmpool.service.api.admin import AdminHandlers
from vmpool.service.api.audit import AuditHandlers
from vmpool.service.api.backup import BackupHandlers
from vmpool.service.api.build_workers import BuildWorkerHandlers
from vmpool.service.api.context import Context
from vmpool.service.api.detached_builds import DetachedBuildHandlers
from vmpool.service.api.files import FileHandlers
from vmpool.service.api.images import ImageHandlers
from vmpool.service.api.method import METHODS, Audit, Method
from vmpool.service.api.processes import ProcessHandlers
from vmpool.service.api.programs import ProgramHandlers
from vmpool.service.api.run import RunHandlers
from vmpool.service.api.sandboxes import SandboxHandlers
from vmpool.service.api.snapshots import SnapshotHandlers
from vmpool.service.api.status import StatusHandlers
from vmpool.service.api.tokens import TokenHandlers
from vmpool.service.api.views import Views
from vmpool.service.caller import Caller
from vmpool.service.service import Service
from vmpool.text import printable

RunHere = Callable[[Any], Awaitable[Any]]
"""Makes the call on this node, with the request that it is given."""


class Router(Protocol):
    """Sends calls to the nodes of a cluster."""

    async def route(self, context: Context, method: Method, request: Any, here: RunHere) -> Any:
        """Makes a call on the node or the nodes that it is for."""


class Api:
    """Serves the methods. It gives each group of handlers the parts of the service that it uses."""

    def __init__(self, service: Service, router: Router | None = None) -> None:
        self.service = service
        self._local = local = service.local
        self._router = router
        config, manager, gateway, monitor = local.config, service.manager, service.gateway, service.monitor
        pools, peers, urls = service.pools, service.peers, service.urls
        views = Views(config, gateway, peers.own_name)
        groups = (
            AdminHandlers(local, manager, pools, service.reloader, monitor.baselines, service.caches),
            AuditHandlers(local.audit),
            BackupHandlers(local, manager),
            BuildWorkerHandlers(local, service.builds, service.factory, gateway, views),
            DetachedBuildHandlers(
                service.builds, service.detached_builds, service.factory, local.tokens, peers
            ),
            FileHandlers(config, manager),
            ImageHandlers(service.builds, service.factory, peers, service.caches),
            ProcessHandlers(config, manager, gateway, monitor),
            ProgramHandlers(
                config, manager, gateway, monitor, service.factory, pools, local.phase, local.burst_gate
            ),
            RunHandlers(config, manager, gateway, monitor, service.factory, local.burst_gate),
            SandboxHandlers(local, manager, service.factory, service.forker, gateway, urls, views),
            SnapshotHandlers(local, manager, service.saver, peers.catalog),
            StatusHandlers(local, pools, peers, gateway, monitor, urls, views, service.http_address),
            TokenHandlers(local.tokens, local.sandboxes, local.pool_access, peers),
        )
        self._handlers = {
            name: MethodType(method.handler, group)
            for name, method in METHODS.items()
            for group in groups
            if method.handler in vars(type(group)).values()
        }

    async def call(self, context: Context, name: str, parameters: Any) -> Any:
        """Makes one call, and returns its result as plain data. A refusal is a VmpoolError."""
        if not (method := METHODS.get(name)):
            raise BadRequest(f"The daemon does not know `{printable(name, 40)}`. Upgrade it and restart it.")
        context.method = name
        if not context.via:
            asyncio.get_running_loop().call_soon(_count_call, context.caller.tenant)
        try:
            caller = context.caller
            with (
                traces.span(name, context.trace, tenant=caller.tenant),
                self._local.buffers.call(caller.tenant, context.request_bytes) as context.charge,
            ):
                self._local.phase.check_is_serving()
                # Before anything is recorded, since a refusal for either must cost the log nothing.
                if not (context.is_counted or context.via):
                    self._local.rates.check(caller)
                if not caller.admin:
                    self._local.audit.shares.check(caller.tenant, caller.name if caller.is_end_user else None)
                request = self._validate(context, method, parameters)
                here = partial(self._run, context, method)
                if self._router and not context.via:
                    return await self._router.route(context, method, request, here)
                return await here(request)
        except Exception as error:
            if not context.via:
                kind = type(error).__name__ if isinstance(error, VmpoolError) else "Bug"
                reason = error.reason if isinstance(error, AtCapacity | SandboxGone) else ""
                metrics.CALL_FAILURES.labels(kind, reason).inc()
            raise

    def _validate(self, context: Context, method: Method, parameters: Any) -> requests.Request:
        try:
            _check_rights(context.caller, method)
            return requests.parse(method.request, parameters)
        except VmpoolError as error:
            named = parameters.get("sandbox") if isinstance(parameters, dict) else None
            self._record_result(context, named, time.monotonic(), call_records.of_error(error))
            raise

    async def _run(self, context: Context, method: Method, request: requests.Request) -> Any:
        caller, handler = context.caller, self._handlers[method.name]
        sandbox_id: str | None = getattr(request, "sandbox", None)
        began = time.monotonic()
        try:
            if context.call_id.is_repeat and not method.idempotent:
                raise call_lost("The connection broke")
            if sandbox_id:
                traces.annotate(sandbox=sandbox_id[:64])
            if caller.is_end_user and (user := getattr(request, "user", None)):
                self._check_account(caller, request, user)
            if self._local.audit.enabled and method.audit is not Audit.IF_FAILED:
                self._record_call(context, method, request)
            # A token is watched by the node that took it, and a key by the node that has its sandbox.
            if caller.token is None or (context.via and not caller.by_key):
                result = await handler(context, request)
            else:
                async with self._local.auth.while_valid(caller.token):
                    result = await handler(context, request)
        except BaseException as error:
            self._record_result(context, sandbox_id, began, call_records.of_error(error))
            raise
        context.after_reply(partial(self._note_success, context, method, sandbox_id, began, result))
        return result

    def _note_success(
        self, context: Context, method: Method, sandbox_id: str | None, began: float, result: Any
    ) -> None:
        outcome = call_records.of_result(result)
        metrics.CALL_SECONDS.labels(method.name).observe(time.monotonic() - began)
        # A job's result may be read any number of times.
        if outcome["outcome"] in metrics.COUNTED_OUTCOMES and method.name != "job.read":
            metrics.WORK_FAILURES.labels(outcome["outcome"]).inc()
        if method.audit is not Audit.IF_FAILED:
            self._record_result(context, sandbox_id, began, outcome)

    def _check_account(self, caller: Caller, request: Any, user: str) -> None:
        """Lets an end user act as another account than the template's only where they could use sudo."""
        if request.sandbox is None:
            name, wants_sudo = self.service.factory.pool_name(caller, request.pool), False
            origin = self.service.pools.sources[name].restorer.origin
        else:
            sandbox = self._local.sandboxes.find(caller, request.sandbox)
            name, wants_sudo, origin = sandbox.lease.pool, sandbox.lease.wants_sudo, sandbox.origin
        pool = self._local.config.now.pools.get(name)
        has_sudo = wants_sudo if not pool or pool.sudo is None else pool.sudo
        if user != origin.template.user and not has_sudo:
            raise NotAllowed(
                "This token may not choose the user of a sandbox without sudo. Leave `user` out."
            )

    def _record_call(self, context: Context, method: Method, request: requests.Request) -> None:
        audit, is_repeat = self._local.audit, context.call_id.is_repeat
        fields = call_records.of_request(request, self._local.config.now.audit.record_code)
        add = audit.add if method.audit is Audit.BEST_EFFORT else audit.add_before_work
        try:
            add("call", **call_records.who(context), **fields, repeat=is_repeat or None)
        except HostError as error:
            raise (call_lost(str(error).rstrip(".")) if is_repeat else error) from None

    def _record_result(
        self, context: Context, sandbox_id: object, began: float, outcome: dict[str, Any]
    ) -> None:
        sandbox = ids.without_secret(sandbox_id[:64]) if isinstance(sandbox_id, str) else None
        ms = round(1000 * (time.monotonic() - began), 1)
        self._local.audit.add("result", **call_records.who(context), sandbox=sandbox, **outcome, ms=ms)


def _count_call(tenant: str) -> None:
    metrics.TENANT_CALLS.labels(metrics.tenant_label(tenant)).inc()


def _check_rights(caller: Caller, method: Method) -> None:
    if caller.metrics_only:
        raise NotAllowed("This token may only read /metrics.")
    if method.who == "admin" and not caller.admin:
        raise NotAllowed(f"Only root or an admin token may call `{method.name}`.")
    if method.who == "tenant" and caller.is_scoped:
        raise NotAllowed(f"A token for one sandbox or label may not call `{method.name}`.")
