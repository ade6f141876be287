"""Parses and matches network rules: a name, a wildcard, a range of addresses or `*`, with ports."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from ipaddress import IPv4Network, IPv6Network, ip_interface

from vmpool.limits import MAX_RULES
from vmpool.policy.hosts import Host, Network, is_subnet, parse_name, parse_port, split_port
from vmpool.text import printable

ALL_PORTS = range(1, 65536)
_MAX_RULE_LENGTH = 300
_SHOWN_RULES = 8


@dataclass(frozen=True)
class Rule:
    """A rule is one entry of an allow or deny list: some hosts, and a range of ports."""

    hosts: str | Network
    """A string is a name, `*.` and a name, or `*`."""
    ports: range

    def __str__(self) -> str:
        hosts = self.hosts
        single = not isinstance(hosts, str) and hosts.num_addresses == 1
        text = str(hosts).partition("/")[0] if single else str(hosts)
        if self.ports == ALL_PORTS:
            return text
        ports = f"{self.ports[0]}-{self.ports[-1]}" if len(self.ports) > 1 else self.ports[0]
        return f"[{text}]:{ports}" if isinstance(hosts, IPv6Network) else f"{text}:{ports}"

    def matches_host(self, host: Host) -> bool:
        """Returns whether a name or an address is among the rule's hosts."""
        if not isinstance(self.hosts, str):
            return not isinstance(host, str) and host in self.hosts
        if self.hosts == "*" or not isinstance(host, str):
            return self.hosts == "*"
        return host.endswith(self.hosts[1:]) if self.hosts.startswith("*") else host == self.hosts

    def covers_hosts(self, other: "Rule") -> bool:
        """Returns whether every host of `other` is one of this rule's."""
        if isinstance(other.hosts, str):
            return self.matches_host(other.hosts)
        return self.hosts == "*" if isinstance(self.hosts, str) else is_subnet(other.hosts, self.hosts)

    def covers_ports(self, other: "Rule") -> bool:
        """Returns whether every port of `other` is one of this rule's."""
        return other.ports[0] in self.ports and other.ports[-1] in self.ports


@lru_cache(4 * MAX_RULES)
def parse_rule(text: str) -> Rule:
    """Parses one rule. Raises ValueError, with a message that names the rule."""
    try:
        if len(text) > _MAX_RULE_LENGTH:
            raise ValueError("it is too long")
        if "://" in text:
            raise ValueError("give the host alone, with no scheme or path, such as example.com:443")
        hosts, ports = split_port(text.strip())
        return Rule(_parse_hosts(hosts), ALL_PORTS if ports is None else _parse_ports(ports))
    except ValueError as error:
        raise ValueError(f"the rule `{printable(text, 80)}` is wrong: {error}") from None


def _parse_ports(text: str) -> range:
    low, dash, high = text.partition("-")
    if not (ports := range(parse_port(low), parse_port(high if dash else low) + 1)):
        raise ValueError("the lower port comes first")
    return ports


def _parse_hosts(text: str) -> str | Network:
    if text == "*":
        return text
    if network := _parse_network(text):
        return network
    if "/" in text:
        raise ValueError("it is not a range such as 10.1.0.0/16, and a rule has no path")
    name = text.removeprefix("*.")
    if "*" in name or name.startswith("."):
        raise ValueError("a wildcard is written as *.example.com")
    return text.removesuffix(name) + parse_name(name if name.isascii() else _as_ascii(name))


def _parse_network(text: str) -> Network | None:
    try:
        interface = ip_interface(text if "%" not in text else "")
    except ValueError:
        return None
    network = interface.network
    if interface.ip != network.network_address:
        raise ValueError(f"write the range as {network}, or the one address as {interface.ip}")
    if isinstance(network, IPv6Network) and (mapped := network.network_address.ipv4_mapped):
        return IPv4Network((mapped, network.prefixlen - 96))
    return network


def _as_ascii(name: str) -> str:
    import idna

    try:
        return idna.encode(name, uts46=True).decode()
    except idna.IDNAError:
        raise ValueError("it is not a valid international name") from None


def expand(texts: Iterable[str], lists: Mapping[str, Sequence[str]]) -> tuple[Rule, ...]:
    """Parses rules, of which `@name` stands for one of the operator's lists."""
    rules: dict[Rule, None] = {}
    for text in texts:
        if text.startswith("@") and text[1:] not in lists:
            raise ValueError(f"the rule `{printable(text, 80)}` names no list under [hosts]")
        members = lists[text[1:]] if text.startswith("@") else [text]
        rules |= dict.fromkeys(map(parse_rule, members))
        if len(rules) > MAX_RULES:
            raise ValueError(f"it has more rules than the limit of {MAX_RULES}")
    return tuple(rules)


def in_words(rules: list[str]) -> str:
    """Describes an allow list for a person, shortened if it is long."""
    shown = ", ".join("the public internet" if rule == "*" else rule for rule in rules[:_SHOWN_RULES])
    if len(rules) > _SHOWN_RULES:
        shown += f" and {len(rules) - _SHOWN_RULES} more"
    return shown or "no network"
