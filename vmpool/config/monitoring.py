"""Defines the sections on the monitor, its rules and the audit log."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from vmpool.config.fields import AbsolutePath, Seconds, Section, check_web_url

EventKind = Literal[
    "exec",
    "fork",
    "open",
    "connect",
    "syscall",
    "allowed",
    "denied",
    "unseen_program",
    "unseen_destination",
    "flood",
    "hidden",
]
Action = Literal["log", "webhook", "cut_network", "quarantine", "kill"]
_Patterns = Annotated[list[Annotated[str, Field(min_length=1, max_length=1024)]], Field(max_length=1000)]
_as_list = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


def _url_with_query(url: str) -> str:
    check_web_url(url.partition("?")[0])
    return url


class RuleConfig(Section):
    """`[rules.NAME]` says which events raise an alert, and what the daemon then does."""

    enabled: bool = True
    events: Annotated[list[EventKind], _as_list, Field(min_length=1)]
    match: Annotated[_Patterns, _as_list] = ["*"]
    ignore: Annotated[_Patterns, _as_list] = []
    count: int = Field(default=1, ge=1, le=10_000)
    within_s: Seconds = 10
    distinct: bool = False
    pools: list[str] | None = None
    action: Annotated[list[Action], _as_list] = ["log"]


@cache
def _built_in_rules() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("rules.toml").read_text())


def merge_built_in_rules(own: Any) -> Any:
    """Adds the built-in rules to the operator's own.

    A table with a built-in rule's name changes only the keys that it has.
    """
    if not (isinstance(own, dict) and all(isinstance(table, dict) for table in own.values())):
        return own
    return {name: _built_in_rules().get(name, {}) | own.get(name, {}) for name in _built_in_rules() | own}


class MonitorConfig(Section):
    """`[monitor]` configures the process that watches sandboxes."""

    enabled: bool = True
    max_events_per_s: int = Field(default=5000, ge=100, le=25_000)
    learn_sandboxes: int = Field(default=1000, ge=0)
    webhook_url: Annotated[str, AfterValidator(_url_with_query)] | None = None


class AuditConfig(Section):
    """`[audit]` says what the audit log records, how often it is signed, and how long it is kept."""

    enabled: bool = True
    record_code: bool = False
    on_failure: Literal["refuse", "warn"] = "refuse"
    checkpoint_every_s: Seconds = 60
    checkpoint_file: AbsolutePath | None = None
    file_mib: float = Field(default=64, ge=0.001, le=1024)
    keep_days: float = Field(default=90, gt=0)
    max_mib: float = Field(default=4096, gt=0)
    tenant_mib_per_hour: float = Field(default=256, ge=0.01, le=1 << 30)
