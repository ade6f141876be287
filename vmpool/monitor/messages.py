"""Defines the daemon's orders to the monitor, and the monitor's reports to the daemon.

`key` names one run of a sandbox: it is the id of its machine.
"""

from dataclasses import dataclass
from typing import TypedDict


class RuleSettings(TypedDict):
    """These are the keys of one rule's table in the configuration."""

    events: list[str]
    match: list[str]
    ignore: list[str]
    count: int
    within_s: float
    distinct: bool
    pools: list[str] | None
    action: list[str]
    """The monitor does not read it. It is here so that a new action makes the rule alert afresh."""


# Orders


@dataclass(frozen=True)
class Configure:
    """Sets the rules and the rate. It is the first order, and comes again when a reload changes them."""

    rules: dict[str, RuleSettings]
    max_events_per_s: int


@dataclass(frozen=True)
class Ping:
    """Asks for a reply, which shows that the monitor has followed every earlier order."""


@dataclass(frozen=True)
class Attach:
    """Starts to watch a sandbox, if that is new. The socket of its events comes with it, if there is one."""

    key: str
    pool: str


@dataclass(frozen=True)
class CheckEvent:
    """Passes on an event that the daemon or the gateway saw, to be checked against the rules."""

    key: str
    kind: str
    subject: str
    source: str


@dataclass(frozen=True)
class Finish:
    """Has the monitor read a sandbox's last events, and then report `Finished`."""

    key: str


@dataclass(frozen=True)
class Detach:
    """Has the monitor forget a sandbox, and then report `Detached`."""

    key: str


Order = Configure | Ping | Attach | CheckEvent | Finish | Detach


# Reports


@dataclass(frozen=True)
class Alert:
    """Says that an event broke a rule."""

    key: str
    rule: str
    kind: str
    subject: str
    source: str
    process: str


@dataclass(frozen=True)
class ProgramStarted:
    """Says that a sandbox ran a program for the first time."""

    key: str
    path: str
    source: str


@dataclass(frozen=True)
class EventsLost:
    """Counts the events that were dropped or malformed since the last such report, and all that were read."""

    key: str
    source: str
    lost: int
    read: int


@dataclass(frozen=True)
class SourceClosed:
    """Says that the socket of a sandbox's events has ended."""

    key: str


@dataclass(frozen=True)
class Finished:
    """Answers `Finish`, after the reports on the last events."""

    key: str


@dataclass(frozen=True)
class Detached:
    """Answers `Detach`. It is the last report on that sandbox."""

    key: str


Report = Alert | ProgramStarted | EventsLost | SourceClosed | Finished | Detached
