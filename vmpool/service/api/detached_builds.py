"""Serves the methods of builds that no connection waits for."""

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from vmpool.errors import HostError, NotAllowed
from vmpool.rpc import image_requests
from vmpool.rpc.build_worker import Recipe
from vmpool.service.api.context import Context
from vmpool.service.api.method import Audit, Method, Route
from vmpool.service.auth.tokens import Tokens
from vmpool.service.builds.detached import UPLOADS_S, DetachedBuilds
from vmpool.service.builds.manager import BuildManager, check_may_build
from vmpool.service.caller import Caller
from vmpool.service.lifecycle.create import SandboxFactory
from vmpool.service.peers import Peers

_PAGE = 100


@dataclass(frozen=True)
class DetachedBuildHandlers:
    """Serves a build in parts. Each call after the first goes to the node that took that one."""

    manager: BuildManager
    builds: DetachedBuilds
    factory: SandboxFactory
    tokens: Tokens
    peers: Peers

    @Method("build.open", who="tenant", route=Route.HERE)
    async def open(self, context: Context, request: image_requests.OpenBuild) -> str:
        """Announces a build, and returns its id."""
        check_may_build(context.caller)
        sizes = {"vcpus": request.min_vcpus, "memory_mib": request.min_memory_mib}
        pool = self.factory.pool_name(context.caller, None)
        settings = self.manager.settings_for(context.caller.tenant, pool, {}, sizes, wants_sudo=True)
        return (await self.builds.open(context.caller, request.name, settings)).job.id

    @Method("build.grant", who="tenant", route=Route.BUILDER, audit=Audit.IF_FAILED)
    async def grant(self, context: Context, request: image_requests.OnBuild) -> str:
        """Returns a token that can upload to one build and do nothing else, and so may go into a URL."""
        check_may_build(caller := context.caller)
        (build := self.builds.find(caller, request.build)).check_is_waiting()
        if not build.upload_token:
            expires_at = min(time.time() + UPLOADS_S, caller.expires_at or float("inf"))
            # No sandbox has a build's id.
            rights = Caller(caller.tenant, may_list=False, sandbox=request.build, expires_at=expires_at)
            build.upload_token = self.tokens.mint(caller, rights)
        with suppress(HostError):
            await self.peers.publish_tokens()
        return build.upload_token

    @Method("build.upload", route=Route.BUILDER, idempotent=False, uploads=True)
    async def upload(self, context: Context, request: image_requests.UploadToBuild) -> None:
        """Stores a tar file for one folder of a build's context."""
        assert context.upload
        if context.caller.sandbox != request.build:
            raise NotAllowed("This token may not upload to that build. Use the URL that was given for it.")
        (build := self.builds.find(context.caller, request.build)).check_is_waiting()
        await self.manager.receive(build.job, request.folder, context.upload)

    @Method("build.start", who="tenant", route=Route.BUILDER, idempotent=False)
    async def start(self, context: Context, request: image_requests.StartBuild) -> None:
        """Starts a build, and does not wait for it."""
        check_may_build(context.caller)
        recipe = Recipe(**request.model_dump(exclude={"build"}, exclude_none=True))
        self.builds.find(context.caller, request.build).start(recipe)

    @Method("build.read", who="tenant", route=Route.BUILDER, audit=Audit.IF_FAILED)
    async def read(self, context: Context, request: image_requests.ReadBuild) -> dict[str, Any]:
        """Returns a build's state, and a page of its output."""
        check_may_build(context.caller)
        build = self.builds.find(context.caller, request.build)
        lines = build.lines[request.offset : request.offset + _PAGE]
        return {"state": build.state, "problem": build.error, "lines": lines}
