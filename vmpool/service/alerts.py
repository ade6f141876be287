"""Acts when a sandbox breaks a rule."""

import asyncio
import logging
from typing import Any

import requests

from vmpool import metrics
from vmpool.audit.chain import timestamp
from vmpool.audit.log import AuditLog
from vmpool.config import LiveConfig
from vmpool.host.http import streamed_request
from vmpool.host.tasks import Tasks, start_thread
from vmpool.service.lifecycle.manager import SandboxManager
from vmpool.service.sandboxes.sandbox import Cause, Sandbox

log = logging.getLogger(__name__)

_MAX_UNSENT = 1000
_SEND_S = 5
_PAUSES_S = (0, 1, 5)


class Alerts:
    """Records alerts, and takes their rules' actions."""

    def __init__(self, config: LiveConfig, audit: AuditLog, manager: SandboxManager) -> None:
        self.webhooks = Tasks()
        self._config = config
        self._audit = audit
        self._manager = manager
        self._senders = asyncio.Semaphore(4)

    def raise_alert(self, sandbox: Sandbox, name: str, event: dict[str, str]) -> None:
        """Handles one event that matched the rule `name`."""
        lease, manager = sandbox.lease, self._manager
        if not (rule := self._config.now.rules.get(name)):
            return
        about = {"sandbox": lease.id, "tenant": lease.tenant, "pool": lease.pool}
        alert = {**about, "rule": name, **event, "action": rule.action}
        self._audit.add("alert", **alert)
        metrics.ALERTS.labels(name).inc()
        why = f"it broke the rule `{name}` ({event.get('event')}: {event.get('subject')})"
        log.warning("Alert on sandbox %s: %s", lease.id, why, extra={**about, "reason": name})
        if "webhook" in rule.action:
            self.webhooks.start(self._send({"time": timestamp(), **alert, "labels": lease.labels}))
        if "quarantine" in rule.action:
            manager.in_background(manager.quarantine(sandbox, why))
        elif "kill" in rule.action:
            manager.kill_soon(sandbox, Cause("rule", why))
        elif "cut_network" in rule.action:
            manager.in_background(manager.cut_network(sandbox, why))

    async def _send(self, alert: dict[str, Any]) -> None:
        url, problem = self._config.now.monitor.webhook_url or "", "too many are waiting"
        if len(self.webhooks) <= _MAX_UNSENT:
            for pause_s in _PAUSES_S:
                await asyncio.sleep(pause_s)
                async with self._senders:
                    if not (problem := await start_thread(lambda: _post(url, alert))):
                        return
        log.error("The webhook for an alert on sandbox %s was not sent: %s", alert["sandbox"], problem)
        self._audit.add("gap", sandbox=alert["sandbox"], source="webhook", rule=alert["rule"], why=problem)


def _post(url: str, alert: dict[str, Any]) -> str:
    """Sends an alert. It gives what went wrong, without the URL, which is often a secret."""
    try:
        with streamed_request("POST", url, _SEND_S, alert) as answer:
            return "" if 200 <= answer.status_code < 300 else f"HTTP {answer.status_code}"
    except requests.RequestException as error:
        return type(error).__name__
