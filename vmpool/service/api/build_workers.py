"""Serves the methods that a build's worker calls, with the token that it was lent."""

import socket
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from vmpool.errors import NotAllowed
from vmpool.host import namespaces, process
from vmpool.host.tasks import in_thread
from vmpool.images.templates import Template
from vmpool.rpc import image_requests, requests
from vmpool.service.api import results
from vmpool.service.api.context import Context
from vmpool.service.api.method import Audit, Method, Route
from vmpool.service.api.views import Views
from vmpool.service.builds.job import BuildSettings, Job
from vmpool.service.builds.manager import BuildManager
from vmpool.service.lifecycle.create import SandboxFactory
from vmpool.service.sandboxes.sandbox import Sandbox
from vmpool.service.sidecars.gateway_client import GatewayClient
from vmpool.service.state import LocalState

_STEPS_TEMPLATE = "build"


@dataclass(frozen=True)
class BuildWorkerHandlers:
    """Gives a worker its tenant's cache, and sandboxes that are like any other of that tenant's."""

    local: LocalState
    builds: BuildManager
    factory: SandboxFactory
    gateway: GatewayClient
    views: Views

    @Method("worker.cached", route=Route.HERE, audit=Audit.IF_FAILED)
    async def cached(self, context: Context, request: image_requests.OnKey) -> str | None:
        """Returns the path of a cached image or layer, which then stays until the build ends."""
        job, _ = self._job_of(context)
        found = self.local.tenant_images.cache_of(job.key.tenant).cached(request.key)
        return str(job.pin(found)) if found else None

    @Method("worker.store", route=Route.HERE, audit=Audit.IF_FAILED)
    async def store(self, context: Context, request: image_requests.StoreInCache) -> str:
        """Moves a file of the worker's into the cache, and returns its new path."""
        job, _ = self._job_of(context)
        return str(
            await self.local.tenant_images.add(job.key.tenant, request.key, Path(request.file), job.pin)
        )

    @Method("worker.find_template", route=Route.HERE)
    async def find_template(self, context: Context, request: image_requests.FindTemplate) -> dict[str, Any]:
        """Returns a template that the build's caller could start a sandbox from."""
        job, settings = self._job_of(context)
        return asdict(
            await self.factory.parts.find_template(job.caller, settings.pool, request.name, job.pin)
        )

    @Method("worker.create", route=Route.HERE)
    async def create(self, context: Context, request: image_requests.CreateForBuild) -> dict[str, Any]:
        """Makes a sandbox for steps, or one that tries the result and so warms it for the first claim."""
        job, settings = self._job_of(context)
        wanted: dict[str, Any] = {"template": _STEPS_TEMPLATE, **settings.step_sizes}
        if request.is_the_result:
            at_least = {f"min_{size}": amount for size, amount in settings.min_sizes.items()}
            wanted = {"template": job.key.name, **at_least}
        return self.views.describe(await self._create(context, wanted, Template(**vars(request.template))))

    @Method("worker.open_proxy", route=Route.HERE)
    async def open_proxy(self, context: Context, request: requests.Request) -> dict[str, Any]:
        """Opens a proxy on the worker's loopback, with the network of a new sandbox that runs nothing.

        So a pull gets the pool's rules, secrets and limits, and is recorded, as a step's traffic is.
        """
        pid = self._job_of(context)[0].worker_pid or 0
        started_at = process.start_time(pid) or 0

        def listen() -> socket.socket:
            namespaces.enter_network_of(pid, started_at)
            return namespaces.listen_on_loopback()

        sandbox = await self._create(context, {}, None)
        with await in_thread(listen) as listener:
            await self.gateway.serve_proxy(sandbox, listener)
            return {"sandbox": sandbox.id, "port": listener.getsockname()[1]}

    @Method("worker.denials", route=Route.HERE, audit=Audit.IF_FAILED)
    async def denials(self, context: Context, request: requests.OnSandbox) -> list[str]:
        """Returns a note on what a proxy denied, if it denied anything."""
        sandbox = self.local.sandboxes.find(self._job_of(context)[0].caller, request.sandbox)
        denials, allowed = (
            await self.gateway.take_denials(sandbox),
            self.gateway.policies.allowed(sandbox.lease),
        )
        return [results.denial_note(denials, allowed, sandbox.lease.cut)] if denials else []

    async def _create(self, context: Context, wanted: dict[str, Any], template: Template | None) -> Sandbox:
        job, settings = self._job_of(context)
        request = requests.Create(
            pool=settings.pool, labels={"build": job.key.name}, wants_sudo=settings.wants_sudo, **wanted
        )
        sandbox = await self.factory.create(job.caller, request, context.call_id, once=True, given=template)
        sandbox.hold()
        job.sandboxes.append(sandbox)
        return sandbox

    def _job_of(self, context: Context) -> tuple[Job, BuildSettings]:
        job = self.builds.by_token.get(context.caller.token or "")
        if not (job and job.settings):
            raise NotAllowed(f"Only a build's own worker may call `{context.method}`.")
        return job, job.settings
