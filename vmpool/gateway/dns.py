"""Serves DNS to a guest that has a network device.

An allowed name gets a fake address, so a connection to that address tells which name is meant. The real
address is looked up, checked and dialled on the host, and the guest never learns it.
"""

import hashlib
import itertools
from ipaddress import IPv4Address

import dns.exception
import dns.flags
import dns.message
import dns.opcode
import dns.rcode
import dns.rdataclass
import dns.rdatatype
import dns.rrset

from vmpool.gateway.enforcer import Denied, PolicyEnforcer
from vmpool.policy.hosts import FAKE_ADDRESSES, Host, parse_name

MAX_QUERY_BYTES = 1232
_MAX_NAMES = 4096
_TTL_S = 5
_ADDRESS_TYPES = (dns.rdatatype.A, dns.rdatatype.AAAA)


class DnsServer:
    """A DNS server answers one guest's queries, and remembers which name each fake address stands for."""

    def __init__(self, enforcer: PolicyEnforcer) -> None:
        self._enforcer = enforcer
        self._names: dict[IPv4Address, str] = {}

    def host_for(self, address: IPv4Address) -> Host:
        """Returns the name that a fake address stands for. Any other address is returned as it is."""
        return self._names.get(address, address)

    async def answer(self, packet: bytes) -> bytes | None:
        """Returns the response to a query, or None if the packet is not one plain query."""
        try:
            query = dns.message.from_wire(packet, question_only=True)
            response = dns.message.make_response(query, recursion_available=True)
        except (dns.exception.DNSException, ValueError):
            return None
        if query.opcode() != dns.opcode.QUERY or len(query.question) != 1:
            return None
        question = query.question[0]
        # Other kinds of record get an empty answer: each would be a way to talk to the outside.
        if question.rdclass == dns.rdataclass.IN and question.rdtype in _ADDRESS_TYPES:
            try:
                name = parse_name(question.name.to_text())
                if not await self._enforcer.resolve(name, None):
                    response.set_rcode(dns.rcode.NXDOMAIN)
                elif question.rdtype == dns.rdatatype.A:
                    record = dns.rrset.from_text(
                        question.name, _TTL_S, "IN", "A", str(self._fake_address(name))
                    )
                    response.answer.append(record)
            except (Denied, ValueError):
                response.set_rcode(dns.rcode.NXDOMAIN)
            except OSError:
                response.set_rcode(dns.rcode.SERVFAIL)
        return response.to_wire()

    def _fake_address(self, name: str) -> IPv4Address:
        """Assigns an address to a name.

        It comes from a hash, so that an address which the guest kept from an earlier gateway means no other
        name.
        """
        first = int.from_bytes(hashlib.sha256(name.encode()).digest()[:4])
        candidates = (
            FAKE_ADDRESSES[1 + n % (FAKE_ADDRESSES.num_addresses - 2)] for n in itertools.count(first)
        )
        address = next(address for address in candidates if self._names.get(address, name) == name)
        self._names.pop(address, None)
        self._names[address] = name
        if len(self._names) > _MAX_NAMES:
            del self._names[next(iter(self._names))]
        return address
