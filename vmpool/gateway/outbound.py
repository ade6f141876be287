"""Relays a guest's connection to its destination: untouched, unless a secret is for that host."""

import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import h11

from vmpool import deadlines
from vmpool.gateway.authority import Authority
from vmpool.gateway.enforcer import PolicyEnforcer, Unreachable
from vmpool.gateway.forwarding import Hop, Refusal, forward, forwardable_headers, header_text, split_url
from vmpool.gateway.secrets import Secret, inject_secrets
from vmpool.gateway.server_name import peek_server_name
from vmpool.gateway.streams import SocketStream, Stream, TlsStream, pipe, run_together, with_timeout
from vmpool.policy.decision import Reason
from vmpool.policy.hosts import Host, authority, parse_authority, parse_name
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

            async def send() -> None:
                if name := await peek_server_name(guest):
                    try:
                        egress.server_name = parse_name(name)
                    except ValueError:
                        if name != str(host):
                            raise self.enforcer.deny(printable(name, 80), Reason.MISDIRECTED) from None
                    self.enforcer.check_server_name(egress)
                await pipe(guest, server)

            await accept()
            await run_together(send(), pipe(server, guest))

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
