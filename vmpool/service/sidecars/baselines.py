"""Learns the programs and destinations that are usual for each template, from its first sandboxes."""

from collections import Counter
from typing import Any

from vmpool.config import LiveConfig
from vmpool.service.store import Store

_MAX_LEARNED = 5000
"""Of each kind, for each template."""


class Baselines:
    """Holds what was learned, in state.db."""

    def __init__(self, config: LiveConfig, store: Store) -> None:
        self._config = config
        self._store = store
        self._sandboxes = Counter[str](dict(store.execute("SELECT template, sandboxes FROM baselines")))
        self._unsaved: set[str] = set()

    def count_sandbox(self, template: str) -> bool:
        """Counts a new sandbox, and says whether it is learned from."""
        if learns := self.is_learning(template):
            self._sandboxes[template] += 1
            self._unsaved.add(template)
        return learns

    def is_learning(self, template: str) -> bool:
        """Tells whether the template has had too few sandboxes to judge by."""
        return self._sandboxes[template] < self._config.now.monitor.learn_sandboxes

    def is_unseen(self, template: str, kind: str, subject: str, learns: bool) -> bool:
        """Learns a subject, or says that it is new.

        What is flagged is not learned, or a second try would pass.
        """
        known = "SELECT 1 FROM usual WHERE template = ? AND kind = ? AND subject = ?"
        if self._store.execute(known, template, kind, subject):
            return False
        if learns:
            count = "SELECT count(*) FROM usual WHERE template = ?1 AND kind = ?2"
            statement = f"INSERT INTO usual SELECT ?1, ?2, ?3 WHERE ({count}) < {_MAX_LEARNED}"
            self._store.execute(statement, template, kind, subject)
        return not learns

    def save(self) -> None:
        """Stores the counts of sandboxes."""
        while self._unsaved:
            template = self._unsaved.pop()
            self._store.execute("REPLACE INTO baselines VALUES (?, ?)", template, self._sandboxes[template])

    def forget(self, template: str) -> None:
        """Drops all that was learned of a template."""
        for table in ("baselines", "usual"):
            self._store.execute(f"DELETE FROM {table} WHERE template = ?", template)
        self._sandboxes.pop(template, None)

    def describe(self, template: str) -> dict[str, Any]:
        """Returns what was learned of a template."""
        rows = self._store.execute("SELECT kind, subject FROM usual WHERE template = ? ORDER BY 2", template)
        usual: dict[str, list[str]] = {"programs": [], "destinations": []}
        for kind, subject in rows:
            usual[f"{kind}s"].append(subject)
        return {"learning": self.is_learning(template), "sandboxes": self._sandboxes[template], **usual}
