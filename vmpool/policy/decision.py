"""Decides whether a sandbox may reach a destination."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from vmpool.policy.hosts import Address, Host, Network, closed_range, final_address, is_subnet
from vmpool.policy.rules import ALL_PORTS, Rule, parse_rule


class Reason(StrEnum):
    UNLISTED = "not allowed"
    DENIED = "denied by a rule"
    CLOSED = "a private, local or reserved address"
    LIMIT = "too many connections at once"
    MISDIRECTED = "asked for over a connection to another host"


@dataclass(frozen=True)
class Rules:
    allow: tuple[Rule, ...]
    deny: tuple[Rule, ...] = ()

    @classmethod
    def parse(cls, allow: Iterable[str], deny: Iterable[str]) -> "Rules":
        return cls(tuple(map(parse_rule, allow)), tuple(map(parse_rule, deny)))

    def as_text(self) -> list[list[str]]:
        return [[str(rule) for rule in rules] for rules in (self.allow, self.deny)]

    def allowing(self, host: Host, port: int | None) -> list[Rule]:
        """With no port, those that allow some port."""
        return [
            rule for rule in self.allow if rule.matches_host(host) and (port is None or port in rule.ports)
        ]

    def denies(self, host: Host, port: int | None) -> bool:
        """With no port, whether one rule denies them all."""
        return any(
            rule.matches_host(host) and (rule.ports == ALL_PORTS if port is None else port in rule.ports)
            for rule in self.deny
        )

    def opens(self, closed: Network, address: Address, port: int | None) -> bool:
        return any(_inside(rule, closed) for rule in self.allowing(address, port))

    def cover(self, wanted: Rule) -> bool:
        """Whether a caller may ask for `wanted`. A rule that names no port asks for those that are open."""
        if any(rule.covers_hosts(wanted) and rule.covers_ports(wanted) for rule in self.deny):
            return False
        closed = None if isinstance(wanted.hosts, str) else closed_range(wanted.hosts.network_address, False)
        must_be_named = closed if closed and _inside(wanted, closed) else None
        return any(
            rule.covers_hosts(wanted)
            and (wanted.ports == ALL_PORTS or rule.covers_ports(wanted))
            and (not must_be_named or _inside(rule, must_be_named))
            for rule in self.allow
        )


def _inside(rule: Rule, closed: Network) -> bool:
    return not isinstance(rule.hosts, str) and is_subnet(rule.hosts, closed)


@dataclass(frozen=True)
class Policy:
    """A destination must pass both the pool's rules and the sandbox's own, so the latter can only narrow."""

    pool: Rules
    own: Rules

    def denies(self, host: Host, port: int | None) -> bool:
        return self.pool.denies(host, port) or self.own.denies(host, port)

    def refuses(self, host: Host, port: int | None) -> Reason | None:
        """Judges what the guest asked for, before any resolver hears of it."""
        if not isinstance(host, str):
            host = final_address(host)
        if self.denies(host, port):
            return Reason.DENIED
        return None if self.pool.allowing(host, port) and self.own.allowing(host, port) else Reason.UNLISTED

    def refuses_address(self, host: Host, address: Address, port: int | None, local: bool) -> Reason | None:
        """Judges what is about to be dialled for `host`. `local` says that it is the host's own address."""
        final = final_address(address)
        if self.denies(address, port) or self.denies(final, port):
            return Reason.DENIED
        if not (closed := closed_range(final, local)):
            return None
        # `*` stands for the public internet alone, also where the pool has opened more.
        named = isinstance(host, str) and any(rule.hosts != "*" for rule in self.own.allowing(host, port))
        opened = self.pool.opens(closed, final, port) and (named or self.own.opens(closed, final, port))
        return None if opened else Reason.CLOSED
