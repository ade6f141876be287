"""Serves the methods by which an admin on another host reads the audit log."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from vmpool.audit import search
from vmpool.audit.log import AuditLog
from vmpool.errors import HostError
from vmpool.rpc import requests
from vmpool.service.api.context import Context
from vmpool.service.api.method import Audit, Method, Route


@dataclass(frozen=True)
class AuditHandlers:
    """Searches this node's log, for one caller at a time."""

    audit: AuditLog
    _turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    @Method("audit.find", requests.FindInAudit, who="admin", route=Route.ALL, audit=Audit.BEST_EFFORT)
    @Method("audit.read", requests.OnSandbox, who="admin", route=Route.ALL, audit=Audit.BEST_EFFORT)
    async def search(self, context: Context, request: requests.Request) -> list[dict[str, Any]]:
        """Returns this node's part of the answer."""
        if not self.audit.enabled:
            raise HostError("The daemon keeps no audit log (audit.enabled).")
        self.audit.flush()
        async with self._turn:
            child = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", search.__name__, self.audit.directory),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={"PYTHONPATH": os.pathsep.join(sys.path)},
            )
            try:
                answer, _ = await child.communicate(json.dumps(request.model_dump()).encode())
            finally:
                with suppress(ProcessLookupError):
                    child.kill()
        if child.returncode:
            raise HostError("The audit log could not be searched. The daemon's log says why.")
        return [json.loads(answer)]
