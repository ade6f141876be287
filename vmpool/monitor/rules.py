"""Checks one sandbox's events against the rules."""

import fnmatch
import itertools
import re
import time

from vmpool.host.token_bucket import TokenBucket
from vmpool.monitor.events import Event
from vmpool.monitor.messages import RuleSettings

_ALERT_BURST, _ALERTS_PER_S = 10, 1 / 60


def _any_of(patterns: list[str]) -> re.Pattern[str]:
    """Compiles patterns into one expression.

    Only `*` is special, since paths and addresses have brackets of their own.
    """
    plain = (re.sub(r"[\[?]", r"[\g<0>]", pattern) for pattern in patterns)
    return re.compile("|".join(map(fnmatch.translate, plain)) or "(?!)")


class Rule:
    """A rule says which events raise an alert, and how many of them it takes."""

    def __init__(self, name: str, fields: RuleSettings) -> None:
        self.name = name
        self.events = fields["events"]
        self.pools = fields["pools"]
        self.count = fields["count"]
        self.within_s = fields["within_s"]
        self.distinct = fields["distinct"]
        self._match, self._ignore = _any_of(fields["match"]), _any_of(fields["ignore"])

    def applies_to(self, subject: str) -> bool:
        """Returns whether the rule matches a subject, and does not ignore it."""
        return bool(self._match.match(subject)) and not self._ignore.match(subject)


class _RuleState:
    """This is what one rule remembers of one sandbox."""

    def __init__(self) -> None:
        self.recent: dict[object, float] = {}
        self.alerted: set[int] = set()
        self.alerts = TokenBucket(_ALERTS_PER_S, _ALERT_BURST)
        self.quiet_until = 0.0


class RuleEngine:
    """An engine decides which rules one sandbox's events break.

    A rule alerts once for each subject, or if it counts, once a minute. Its memory is bounded.
    """

    def __init__(self, pool: str, rules: list[Rule]) -> None:
        self._pool = pool
        self._numbers = itertools.count()
        self._states: dict[str, _RuleState] = {}
        self.set_rules(rules)

    def set_rules(self, rules: list[Rule]) -> None:
        """Replaces the rules with those of `rules` that are for the sandbox's pool."""
        self._by_kind: dict[str, list[Rule]] = {}
        for rule in rules:
            if rule.pools is None or self._pool in rule.pools:
                for kind in rule.events:
                    self._by_kind.setdefault(kind, []).append(rule)
        # A rule that now has a stronger action must not stay quiet about what it has logged.
        self._states.clear()

    def evaluate(self, event: Event) -> list[str]:
        """Counts an event, and returns the names of the rules that alert on it."""
        rules = self._by_kind.get(event.kind, ())
        return [
            rule.name for rule in rules if rule.applies_to(event.subject) and self._should_alert(rule, event)
        ]

    def _should_alert(self, rule: Rule, event: Event) -> bool:
        state = self._states.get(rule.name)
        if state is None:
            state = self._states[rule.name] = _RuleState()
        now = time.monotonic()
        if rule.count == 1:
            if hash(event.subject) in state.alerted or not state.alerts.take():
                return False
            state.alerted.add(hash(event.subject))
            return True
        key = hash(event.subject) if rule.distinct else next(self._numbers)
        state.recent.pop(key, None)
        state.recent[key] = now
        while len(state.recent) > rule.count or next(iter(state.recent.values())) < now - rule.within_s:
            del state.recent[next(iter(state.recent))]
        if len(state.recent) < rule.count or now < state.quiet_until:
            return False
        state.quiet_until = now + 1 / _ALERTS_PER_S
        return True
