"""Decides whether a sandbox may reach a destination."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from vmpool.policy.hosts import Address, Host, Network, closed_range, final_address, is_subnet
from vmpool.policy.rules import ALL_PORTS, Rule, parse_rule


class Reason(StrEnum):
    """A reason says why a destination was denied, in the words that the caller sees."""

    UNLISTED = "not allowed"
    DENIED = "denied by a rule"
    CLOSED = "a private, local or reserved address"
    LIMIT = "too many connections at once"
    MISDIRECTED = "asked for over a connection to another host"
    UNREADABLE = "its TLS or HTTP does not show which site it is for"


@dataclass(frozen=True)
class Rules:
    """These are the allow and deny lists of one pool or one sandbox."""

    allow: tuple[Rule, ...]
    deny: tuple[Rule, ...] = ()

    @classmethod
    def parse(cls, allow: Iterable[str], deny: Iterable[str]) -> "Rules":
        """Parses both lists. Raises ValueError for a wrong rule."""
        return cls(tuple(map(parse_rule, allow)), tuple(map(parse_rule, deny)))

    def as_text(self) -> list[list[str]]:
        """Returns the allow list and the deny list, as text that `parse` takes."""
        return [[str(rule) for rule in rules] for rules in (self.allow, self.deny)]

    def allowing(self, host: Host, port: int | None) -> list[Rule]:
        """Returns the allow rules that match a destination.

        With no port, it returns those that allow some port.
        """
        return [
            rule for rule in self.allow if rule.matches_host(host) and (port is None or port in rule.ports)
        ]

    def denies(self, host: Host, port: int | None) -> bool:
        """Returns whether a deny rule matches a destination. With no port, one rule must deny every port."""
        return any(
            rule.matches_host(host) and (rule.ports == ALL_PORTS if port is None else port in rule.ports)
            for rule in self.deny
        )

    def opens(self, closed: Network, address: Address, port: int | None) -> bool:
        """Returns whether a rule that lies inside the range `closed` allows the address."""
        return any(_inside(rule, closed) for rule in self.allowing(address, port))

    def cover(self, wanted: Rule) -> bool:
        """Returns whether a caller may ask for `wanted`.

        A rule that names no port asks for those that are open.
        """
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
    """A policy joins a pool's rules and a sandbox's own.

    A destination must pass both, so the sandbox's can only narrow.
    """

    pool: Rules
    own: Rules

    def denies(self, host: Host, port: int | None) -> bool:
        """Returns whether a deny rule of the pool or of the sandbox matches a destination."""
        return self.pool.denies(host, port) or self.own.denies(host, port)

    def refuses(self, host: Host, port: int | None) -> Reason | None:
        """Returns why the guest may not ask for a destination, or None if it may.

        This comes before any resolver hears of the name.
        """
        if not isinstance(host, str):
            host = final_address(host)
        if self.denies(host, port):
            return Reason.DENIED
        if self.pool.allowing(host, port) and self.own.allowing(host, port):
            return None
        return Reason.UNLISTED

    def refuses_address(self, host: Host, address: Address, port: int | None, local: bool) -> Reason | None:
        """Returns why an address of `host` may not be dialled, or None if it may.

        `local` says that it is one of this machine's own addresses.
        """
        final = final_address(address)
        if self.denies(address, port) or self.denies(final, port):
            return Reason.DENIED
        if not (closed := closed_range(final, local)):
            return None
        # `*` stands for the public internet alone, also where the pool has opened more.
        named = isinstance(host, str) and any(rule.hosts != "*" for rule in self.own.allowing(host, port))
        opened = self.pool.opens(closed, final, port) and (named or self.own.opens(closed, final, port))
        return None if opened else Reason.CLOSED

    UNREADABLE = "its TLS or HTTP does not show which site it is for"
