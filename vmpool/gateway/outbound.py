"""Carries a guest's connection to its destination: untouched, unless a secret is for that host."""

import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import h11

from vmpool import deadlines
from vmpool.gateway.authority import Authority
from vmpool.gateway.forwarding import Hop, Refusal, forward, header_text, passed_on, split_url
from vmpool.gateway.secrets import Secret, fill_in
from vmpool.gateway.server_name import peek_server_name
from vmpool.gateway.warden import Unreachable, Warden
from vmpool.gateway.wires import SocketWire, TlsWire, Wire, pour, together, within
from vmpool.policy.decision import Reason
from vmpool.policy.hosts import Host, authority, parse_authority, parse_name
from vmpool.text import printable

_HANDSHAKE_S = 15 * deadlines.SCALE


class Interception:
    """What it takes to stand between a guest and a server."""

    def __init__(self, authority_pem: str, also_trusted: str | None) -> None:
        self.authority = Authority(authority_pem)
        self.verifying = ssl.create_default_context()
        self.verifying.set_alpn_protocols(["http/1.1"])
        if also_trusted:
            self.verifying.load_verify_locations(cadata=also_trusted)


async def _nothing() -> None:
    pass


class Outbound:
    def __init__(self, warden: Warden) -> None:
        self.warden = warden
        self.set_secrets([], None)

    def set_secrets(self, secrets: list[Secret], interception: Interception | None) -> None:
        """Open connections use them from their next request on."""
        self._secrets = secrets
        self._interception = interception

    def _secrets_for(self, host: Host, port: int) -> list[Secret]:
        return [secret for secret in self._secrets if secret.is_for(host, port)]

    async def carry(
        self, guest: SocketWire, host: Host, port: int, accept: Callable[[], Awaitable[None]] = _nothing
    ) -> None:
        """Calls `accept` once the destination is allowed. An error before that is the caller's to word."""
        if (interception := self._interception) and self._secrets_for(host, port):
            await self.warden.resolve(host, port)
            await accept()
            await self._intercept(guest, str(host), port, interception)
            return
        async with self.warden.connect(host, port) as (server, passage):

            async def send() -> None:
                if name := await peek_server_name(guest):
                    try:
                        passage.server_name = parse_name(name)
                    except ValueError:
                        if name != str(host):
                            raise self.warden.deny(printable(name, 80), Reason.MISDIRECTED) from None
                    self.warden.check_server_name(passage)
                await pour(guest, server)

            await accept()
            await together(send(), pour(server, guest))

    async def _intercept(self, guest: SocketWire, name: str, port: int, interception: Interception) -> None:
        @asynccontextmanager
        async def connect() -> AsyncIterator[Wire]:
            async with self.warden.connect(name, port) as (server, _):
                try:
                    tls = await within(
                        _HANDSHAKE_S, TlsWire(server, interception.verifying, name).shake_hands()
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
                if text and not _same_place(text, name, port):
                    self.warden.deny(printable(text, 80), Reason.MISDIRECTED)
                    raise Refusal(421, f"This connection leads to {name}, and the request names another host")
            if not target.startswith(b"/"):
                raise Refusal(400, "The request's target is not a path")
            headers, mask = fill_in(self._secrets_for(name, port), passed_on(request))
            host = authority(name, port).removesuffix(":443")
            return Hop(name, connect, host, target, headers, mask=mask)

        client = TlsWire(guest, interception.authority.context_for(name))
        await forward(await within(_HANDSHAKE_S, client.shake_hands()), route)


def _same_place(text: str, name: str, port: int) -> bool:
    try:
        return parse_authority(text, port) == (name, port)
    except ValueError:
        return False
