"""Keeps the builds that no connection waits for. Their callers upload, start and poll, as E2B's SDKs do."""

import asyncio
import time
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Literal

from vmpool import limits
from vmpool.audit.log import AuditLog
from vmpool.errors import BadRequest, NotFound, VmpoolError
from vmpool.host.tasks import Tasks
from vmpool.rpc.build_worker import Recipe
from vmpool.service.auth.authenticator import Authenticator
from vmpool.service.builds.job import BuildSettings, Job
from vmpool.service.builds.manager import BuildManager
from vmpool.service.caller import Caller
from vmpool.text import printable

UPLOADS_S = 3600
"""How long a build may wait to be started."""
_KEPT_ENDED = limits.MAX_OPEN_BUILDS
"""For each tenant."""
_MAX_LINES, _MAX_LINE_BYTES = 2000, 200


@dataclass(eq=False)
class DetachedBuild:
    """Holds a build's state and output, also for a while after its end."""

    job: Job
    state: Literal["waiting", "building", "ready", "error"] = "waiting"
    error: str | None = None
    lines: list[tuple[float, str]] = field(default_factory=list)
    """Each with its time."""
    upload_token: str | None = None
    recipe: asyncio.Future[Recipe] = field(default_factory=asyncio.Future)
    _unfinished: dict[str, bytes] = field(default_factory=dict)

    def check_is_waiting(self) -> None:
        """Raises if it has been started."""
        if self.state != "waiting":
            raise BadRequest("That build has been started, or has waited for too long. Ask for a new one.")

    def start(self, recipe: Recipe) -> None:
        """Lets it run, with the files that it has by now."""
        self.check_is_waiting()
        self.state = "building"
        self.recipe.set_result(recipe)

    def take_output(self, stream: str, data: bytes) -> None:
        """Adds output to the lines, up to their limit."""
        *whole, rest = (self._unfinished.get(stream, b"") + data).split(b"\n")
        self._unfinished[stream] = rest[: _MAX_LINE_BYTES + 1]
        for line in whole[: _MAX_LINES - len(self.lines)]:
            is_last = len(self.lines) == _MAX_LINES - 1
            text = "The rest of the output is left out." if is_last else printable(line, _MAX_LINE_BYTES)
            self.lines.append((time.time(), text))

    def end(self, error: str | None) -> None:
        """Records how it ended."""
        for stream in [stream for stream, rest in self._unfinished.items() if rest]:
            self.take_output(stream, b"\n")
        self.state, self.error = "error" if error else "ready", error


class DetachedBuilds:
    """Owns the detached builds of this node. They do not outlive the daemon."""

    def __init__(self, manager: BuildManager, auth: Authenticator, audit: AuditLog) -> None:
        self.tasks = Tasks()
        self._manager = manager
        self._auth = auth
        self._audit = audit
        self._by_id: dict[str, DetachedBuild] = {}

    async def open(self, caller: Caller, name: str, settings: BuildSettings) -> DetachedBuild:
        """Returns a new build that waits for its files and its recipe."""
        opened = asyncio.Future[DetachedBuild]()
        self.tasks.start(self._follow(caller, name, settings, opened))
        return await asyncio.shield(opened)

    def find(self, caller: Caller, build_id: str) -> DetachedBuild:
        """Returns a build of the caller's tenant. Another tenant's gives the same error as an unknown id."""
        build = self._by_id.get(build_id)
        if not build or build.job.key.tenant != caller.tenant:
            raise NotFound(
                f"There is no build {printable(build_id, 40)}. A restart of the daemon ends builds."
            )
        return build

    async def _follow(
        self, caller: Caller, name: str, settings: BuildSettings, opened: asyncio.Future[DetachedBuild]
    ) -> None:
        build, outcome, problem = None, "cancelled", "The build was stopped. See the daemon's log."
        try:
            async with (
                self._auth.while_valid(caller.token) if caller.token else nullcontext(),
                self._manager.open(caller, "template", name, settings) as job,
            ):
                build = self._by_id[job.id] = DetachedBuild(job)
                opened.set_result(build)
                if not (await asyncio.wait([build.recipe], timeout=UPLOADS_S))[0]:
                    raise BadRequest(f"The build was not started within {UPLOADS_S} s.")
                await self._manager.run(job, build.recipe.result(), build.take_output)
            outcome, problem = "ok", ""
        except VmpoolError as error:
            outcome, problem = type(error).__name__, str(error)
            if not build:
                opened.set_exception(error)
        finally:
            opened.cancel()
            if build:
                build.end(problem or None)
                # No call's result tells how it ended.
                about = {"tenant": caller.tenant, "token": caller.name, "build": build.job.id, "name": name}
                self._audit.add("build", **about, outcome=outcome)
                self._forget_old(caller.tenant)

    def _forget_old(self, tenant: str) -> None:
        own = (build for build in self._by_id.values() if build.job.key.tenant == tenant)
        for build in [build for build in own if build.state in ("ready", "error")][:-_KEPT_ENDED]:
            del self._by_id[build.job.id]
