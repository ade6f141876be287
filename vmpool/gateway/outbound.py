"""Relays a guest's connection to its destination: untouched, unless a secret is for that host."""

import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import h11

from vmpool import deadlines
from vmpool.gateway.authority import Authority
from vmpool.gateway.enforcer import Egress, PolicyEnforcer, Unreachable
from vmpool.gateway.forwarding import Hop, Refusal, forward, forwardable_headers, header_text, split_url
from vmpool.gateway.host_headers import HostReader, UnreadableRequest
from vmpool.gateway.secrets import Secret, inject_secrets
from vmpool.gateway.server_name import UnreadableHello, peek_server_name
from vmpool.gateway.streams import SocketStream, Stream, TlsStream, pipe, run_together, with_timeout
from vmpool.policy.decision import Reason
from vmpool.policy.hosts import Host, authority, parse_authority
from vmpool.text import printable

_HANDSHAKE_S = 15 * deadlines.SCALE


class Interception:
    """An interception holds the TLS settings for both sides: the guest's and the real server's."""

    def __init__(self, authority_pem: str, also_trusted: str | None) -> None:
        self.authority = Authority(authority_pem)
        self.client_context = ssl.create_default_context()
        self.client_context.set_alpn_protocols(["http/1.1"])
        if also_trusted:
            self.client_context.load_verify_locations(cadata=also_trusted)


async def _nothing() -> None:
    pass


class Outbound:
    """This relays one sandbox's outgoing connections, and injects its secrets where they belong."""

    def __init__(self, enforcer: PolicyEnforcer) -> None:
        self.enforcer = enforcer
        self.set_secrets([], None)

    def set_secrets(self, secrets: list[Secret], interception: Interception | None) -> None:
        """Replaces the sandbox's secrets. Open connections use them from their next request on."""
        self._secrets = secrets
        self._interception = interception

    def _secrets_for(self, host: Host, port: int) -> list[Secret]:
        return [secret for secret in self._secrets if secret.is_for(host, port)]

    async def relay(
        self, guest: SocketStream, host: Host, port: int, accept: Callable[[], Awaitable[None]] = _nothing
    ) -> None:
        """Relays bytes between the guest and a destination until both are done.

        It calls `accept` once the destination is allowed. The caller must tell the guest of an error that
        comes before that.
        """
        if (interception := self._interception) and self._secrets_for(host, port):
            await self.enforcer.resolve(host, port)
            await accept()
            await self._intercept(guest, str(host), port, interception)
            return
        async with self.enforcer.connect(host, port) as (server, egress):

            def check_hosts(data: bytes) -> bytes:
                for text in dict.fromkeys(hosts.hosts_in(data)):
                    self._check_site(egress, text)
                return data

            async def send() -> None:
                try:
                    if name := await peek_server_name(guest):
                        self._check_site(egress, name)
                    await pipe(guest, server, check_hosts)
                except (UnreadableHello, UnreadableRequest):
                    raise self.enforcer.deny(authority(host, port), Reason.UNREADABLE) from None

            hosts = HostReader()
            await accept()
            await run_together(send(), pipe(server, guest))

    def _check_site(self, egress: Egress, text: str) -> None:
        """Raises Denied unless the site that TLS or HTTP names is the destination, or is allowed as well."""
        try:
            site = parse_authority(text, egress.port)[0] if text != str(egress.host) else egress.host
        except ValueError:
            raise self.enforcer.deny(printable(text, 80), Reason.MISDIRECTED) from None
        egress.server_name = site
        self.enforcer.check_server_name(egress)

    async def _intercept(self, guest: SocketStream, name: str, port: int, interception: Interception) -> None:
        @asynccontextmanager
        async def connect() -> AsyncIterator[Stream]:
            async with self.enforcer.connect(name, port) as (server, _):
                try:
                    tls = await with_timeout(
                        _HANDSHAKE_S, TlsStream(server, interception.client_context, name).handshake()
                    )
                except ssl.SSLCertVerificationError as error:
                    raise Unreachable(
                        f"The certificate of {name} is not valid: {error.verify_message}"
                    ) from None
                except OSError:
                    raise Unreachable(f"The TLS handshake with {name} failed") from None
                yield tls

        def route(request: h11.Request) -> Hop:
            asked, target = split_url(request.target, b"https") or (None, request.target)
            for text in (asked, header_text(request, b"host")):
                if text and not _is_same_authority(text, name, port):
                    self.enforcer.deny(printable(text, 80), Reason.MISDIRECTED)
                    raise Refusal(421, f"This connection leads to {name}, and the request names another host")
            if not target.startswith(b"/"):
                raise Refusal(400, "The request's target is not a path")
            headers, mask = inject_secrets(self._secrets_for(name, port), forwardable_headers(request))
            host = authority(name, port).removesuffix(":443")
            return Hop(name, connect, host, target, headers, mask=mask)

        client = TlsStream(guest, interception.authority.context_for(name))
        await forward(await with_timeout(_HANDSHAKE_S, client.handshake()), route)


def _is_same_authority(text: str, name: str, port: int) -> bool:
    try:
        return parse_authority(text, port) == (name, port)
    except ValueError:
        return False
