"""Knows the other nodes, and whether each is alive. A report and a direct answer are both signs of life."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from vmpool import deadlines, ids
from vmpool.cluster.kv_mirror import KvMirror
from vmpool.cluster.nats_connection import NatsConnection
from vmpool.cluster.reports import RETURNING, Report
from vmpool.errors import HostError, SandboxGone
from vmpool.host.tasks import Tasks
from vmpool.service.quotas import QuotaTable
from vmpool.service.state import LocalState

log = logging.getLogger(__name__)

BEAT_S = 1 * deadlines.SCALE
SILENT_S = 2.5 * deadlines.SCALE
LOST_S = 8 * deadlines.SCALE
REMEMBERED_S = 86_400
_STALE_S = 60 * deadlines.SCALE
_LOOK_S = 0.25


class Member:
    """Stands for another node."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self.heard_at = time.monotonic()
        self.silent_since: float | None = None
        self.probe_at = 0.0
        self.was_lost = False

    def note_alive(self) -> None:
        """Records a sign of life."""
        self.heard_at, self.silent_since = time.monotonic(), None

    def note_silence(self, since: float) -> None:
        """Records that it has not answered since this time, unless it was silent before."""
        self.silent_since = self.silent_since or max(since, self.heard_at)

    @property
    def is_on_this_host(self) -> bool:
        return self.report.address.startswith(("127.", "[::1]:", "localhost:"))

    @property
    def patience_s(self) -> float:
        return deadlines.PICK_UP_S if self.report.state in RETURNING else LOST_S

    @property
    def is_lost(self) -> bool:
        return self.silent_since is not None and time.monotonic() - self.silent_since > self.patience_s

    @property
    def is_gone(self) -> bool:
        return self.report.state == "stopped" or self.is_lost

    @property
    def takes_claims(self) -> bool:
        return self.report.state == "serving" and self.silent_since is None

    @property
    def state(self) -> str:
        if self.report.state == "stopped" or (self.report.state in RETURNING and not self.is_lost):
            return self.report.state
        return "lost" if self.is_lost else "silent" if self.silent_since else self.report.state

    def as_error(self) -> SandboxGone:
        """Returns the error for a call to one of its sandboxes, once it is gone."""
        what = "was stopped" if self.report.state == "stopped" else "does not answer"
        return SandboxGone(
            f"The sandbox is lost: its node, {self.report.name}, {what}. Unless the node comes back with it, "
            "its variables and files are gone; create a new sandbox.",
            "node_lost",
        )


class Members:
    """Holds the other nodes by their tags, and counts their tenants towards the quotas."""

    def __init__(self, local: LocalState, nats: NatsConnection) -> None:
        self.table = KvMirror(nats, "nodes", REMEMBERED_S, mirrored=False, on_record=self._on_record)
        self.twin: Report | None = None
        """What NATS held under this node's own tag when it connected."""
        self._local = local
        self._store = store = local.store
        self._nats = nats
        self._by_tag: dict[str, Member] = {}
        self._quotas: dict[str, QuotaTable] = {}
        # So that a daemon which starts while NATS is away still finds them.
        for (text,) in store.execute("SELECT report FROM members WHERE tag != ?", store.tag):
            report = Report.model_validate_json(text)
            self._by_tag[report.tag] = Member(report)

    def __iter__(self) -> Iterator[Member]:
        return iter(list(self._by_tag.values()))

    def __len__(self) -> int:
        return len(self._by_tag)

    async def find(self, tag: str | None) -> Member | None:
        """Returns the node with this tag, or None if it is unknown or is this one."""
        if tag is None or tag == self._store.tag:
            return None
        if tag not in self._by_tag:
            await self.table.catch_up_patiently()
        elif not self.is_present(tag):
            await self.table.catch_up()
        return self._by_tag.get(tag)

    async def owner_of(self, sandbox_id: str) -> Member | None:
        """Returns the node that made a sandbox, as `find` does."""
        return await self.find(ids.tag_in_id(ids.without_secret(sandbox_id)))

    def present(self) -> list[Member]:
        """Returns the nodes that are not gone."""
        return [member for member in self if not member.is_gone]

    def is_present(self, tag: str) -> bool:
        """Tells whether another node has this tag, and is not gone."""
        return tag in self._by_tag and not self._by_tag[tag].is_gone

    def remember(self, report: Report) -> None:
        """Stores a node's address in state.db."""
        brief = report.model_dump_json(include={"tag", "name", "address", "time", "state"})
        with suppress(HostError):
            self._store.execute("INSERT OR REPLACE INTO members VALUES (?, ?)", report.tag, brief)

    def update(self, report: Report, is_fresh: bool = True) -> None:
        """Takes a report. One that is not fresh was in NATS before this node connected."""
        known = self._by_tag.get(report.tag)
        if not known or (known.report.address, known.report.state) != (report.address, report.state):
            self.remember(report)
        member = self._by_tag[report.tag] = known or Member(report)
        is_old = not is_fresh and time.time() - report.time > _STALE_S
        if is_fresh or not (known or is_old):
            member.note_alive()
        elif is_old and not known:
            member.silent_since, member.was_lost = time.monotonic() - 2 * deadlines.PICK_UP_S, True
        elif known and known.silent_since is None and known.report.time > report.time:
            return
        was, member.report = known and known.report.state, report
        if was != report.state:
            self._share_quotas()
        elif not member.is_gone:
            self._local.quotas.usage_by_node[report.tag] = report.tenants
        if is_fresh:
            for tenant, calls in report.calls.items():
                self._local.rates.charge(tenant, calls)

    async def watch(self, probe: Callable[[Member], Coroutine[Any, Any, None]]) -> None:
        """Looks for silent nodes for ever, and asks each directly.

        Silence counts only while this node listens.
        """
        probes, listening_since = Tasks(), time.monotonic()
        try:
            while True:
                before = time.monotonic()
                await asyncio.sleep(_LOOK_S)
                now = time.monotonic()
                if not self._nats.up_since or now - before > SILENT_S:
                    listening_since = now
                for member in self:
                    is_silent = now - max(member.heard_at, listening_since) > SILENT_S
                    if member.report.state != "stopped" and is_silent:
                        member.note_silence(listening_since)
                    if member.silent_since and now > member.probe_at:
                        member.probe_at = now + BEAT_S * (5 if member.is_gone else 1)
                        probes.start(probe(member))
                    self._note_change(member)
        finally:
            probes.cancel()

    def _on_record(self, key: str, value: Any) -> None:
        kind, _, tag = key.partition(".")
        if kind == "terms" and tag != self._store.tag:
            self._quotas[tag] = value
            self._share_quotas()
        elif kind == "report":
            with suppress(ValidationError):
                report = Report.model_validate(value)
                if tag == self._store.tag:
                    self.twin = report
                else:
                    self.update(report, is_fresh=self._nats.up_since is not None)

    def _share_quotas(self) -> None:
        """Tells the quotas what the nodes that are not gone hold and set."""
        reports, quotas = [member.report for member in self.present()], self._local.quotas
        quotas.usage_by_node = {report.tag: report.tenants for report in reports}
        tables = (self._quotas.get(report.tag, {}) for report in reports)
        quotas.other_tables = list({repr(table): table for table in tables if any(table.values())}.values())

    def _note_change(self, member: Member) -> None:
        report = member.report
        if member.is_gone and time.time() - report.time > REMEMBERED_S:
            del self._by_tag[report.tag]
            self._quotas.pop(report.tag, None)
            with suppress(HostError):
                self._store.execute("DELETE FROM members WHERE tag = ?", report.tag)
        if (is_lost := member.is_lost and report.state != "stopped") == member.was_lost:
            return
        member.was_lost = is_lost
        self._share_quotas()
        if is_lost:
            count = sum(holding.sandboxes for holding in report.tenants.values())
            log.warning("Node %s does not answer. It is lost, with its %d sandboxes", report.name, count)
        else:
            log.info("Node %s is back", report.name)
        self._local.audit.add("node", name=report.name, outcome="lost" if is_lost else "back")
