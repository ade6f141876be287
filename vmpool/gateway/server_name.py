"""Reads which server a TLS client asks for, without ending its TLS."""

import ssl
import sys

from vmpool.gateway.streams import SocketStream

_RECORD_TYPES = range(0x14, 0x19)
_MAX_HELLO_BYTES = 64 << 10


class UnreadableHello(Exception):
    """Says that a client speaks TLS, and that the server it wants cannot be told."""


class _Reader:
    """Lets OpenSSL do the parsing, and stops it as soon as it has the name."""

    def __init__(self) -> None:
        self.names: list[str | None] = []
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        # Only to get as far as the name, however old the client is.
        self.context.set_ciphers("ALL:@SECLEVEL=0")
        self.context.minimum_version = ssl.TLSVersion.MINIMUM_SUPPORTED
        self.context.sni_callback = self._note

    def _note(self, _: object, name: str | None, __: object) -> int:
        self.names.append(name)
        return ssl.ALERT_DESCRIPTION_ACCESS_DENIED


_reader = _Reader()


def _continue_handshake(tls: ssl.SSLObject) -> None:
    """Reads on in silence. Python logs each name that is not ASCII, so a guest could fill the log."""
    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
    try:
        tls.do_handshake()
    finally:
        sys.unraisablehook = hook


async def peek_server_name(stream: SocketStream) -> str | None:
    """Returns the server name (SNI) in a TLS client's hello. None stands for no name, or for no TLS.

    It waits for the client's first bytes, and leaves them unread. It raises UnreadableHello for any record
    that a server might skip on its way to a hello.
    """
    seen = await stream.read()
    if len(seen) == 1 and seen[0] in _RECORD_TYPES:
        seen += await stream.read()
    if not (len(seen) > 1 and seen[0] in _RECORD_TYPES and seen[1] == 3):
        stream.unread(seen)
        return None
    incoming, data = ssl.MemoryBIO(), seen
    tls = _reader.context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    while data and len(seen) <= _MAX_HELLO_BYTES:
        incoming.write(data)
        names: list[str | None] = []
        _reader.names = names
        try:
            _continue_handshake(tls)
        except ssl.SSLWantReadError:
            data = await stream.read()
            seen += data
        except ssl.SSLError:
            if not names:
                break
            stream.unread(seen)
            return names[0]
    raise UnreadableHello
