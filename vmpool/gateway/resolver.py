"""Looks names up on the host. No search domain is ever added, so a resolver hears only the name itself."""

import asyncio
import os
from contextlib import suppress

import dns.asyncresolver
import dns.exception
import dns.name
import dns.nameserver
import dns.resolver

from vmpool import deadlines
from vmpool.policy.hosts import Address, parse_address, parse_authority

_HOSTS_FILE, _RESOLVER_FILE = "/etc/hosts", "/etc/resolv.conf"
_LOOKUP_S = 4 * deadlines.SCALE
_OTHER_FAMILY_S = 0.5 * deadlines.SCALE
_CACHED_ANSWERS = 4096


class ResolverFailed(OSError):
    """The host's name servers gave no answer, so it is unknown whether the name exists."""


def _changed_at(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return 0


def _read_hosts_file() -> dict[str, list[Address]]:
    known: dict[str, list[Address]] = {}
    with suppress(OSError), open(_HOSTS_FILE, errors="replace") as file:
        for line in file:
            with suppress(ValueError):
                address, *names = line.partition("#")[0].lower().split()
                for name in names:
                    known.setdefault(name, []).append(parse_address(address))
    return known


class Resolver:
    """A resolver looks in the configured addresses, then in the hosts file, and then asks DNS."""

    def __init__(self, servers: list[str], addresses: dict[str, str]) -> None:
        self._servers = [parse_authority(server, 53) for server in servers]
        self._configured = {name: [parse_address(address)] for name, address in addresses.items()}
        self._files: list[int] = []

    async def addresses_of(self, name: str) -> list[Address]:
        """Returns a name's addresses, IPv4 first. The list is empty if there is no such name."""
        if (files := [_changed_at(_HOSTS_FILE), _changed_at(_RESOLVER_FILE)]) != self._files:
            self._files = files
            self._reload()
        if name in self._known:
            return sorted(self._known[name], key=lambda address: address.version)
        lookups = [asyncio.create_task(self._look_up(name, kind)) for kind in ("A", "AAAA")]
        try:
            # Some resolvers never answer for IPv6.
            await asyncio.wait(lookups, timeout=_OTHER_FAMILY_S if await lookups[0] else None)
        finally:
            answers = []
            for lookup in lookups:
                if not lookup.done():
                    lookup.cancel()
                elif not lookup.cancelled():
                    answers.append(lookup.result())
        if not any(answers) and None in answers:
            raise ResolverFailed(f"the host's resolver gave no answer for {name}")
        return [address for answer in answers for address in answer or ()]

    def _reload(self) -> None:
        self._known = _read_hosts_file() | self._configured
        self._dns = dns.asyncresolver.Resolver(configure=False)
        if self._servers:
            self._dns.nameservers = [dns.nameserver.Do53Nameserver(str(a), port) for a, port in self._servers]
        else:
            with suppress(dns.exception.DNSException, ValueError):
                self._dns.read_resolv_conf(_RESOLVER_FILE)
            self._dns.nameservers = self._dns.nameservers or ["127.0.0.1"]
        self._dns.cache = dns.resolver.LRUCache(_CACHED_ANSWERS)
        self._dns.timeout, self._dns.lifetime = _LOOKUP_S / 3, _LOOKUP_S

    async def _look_up(self, name: str, kind: str) -> list[Address] | None:
        try:
            answer = await self._dns.resolve(dns.name.from_text(name), kind, raise_on_no_answer=False)
        except dns.resolver.NXDOMAIN:
            return []
        except (dns.exception.DNSException, OSError):
            return None
        return [parse_address(record.to_text()) for record in answer.rrset or ()]
