"""Reads which server a TLS client asks for, without ending its TLS."""

import ssl
from contextlib import suppress

from vmpool.gateway.streams import SocketStream

_HANDSHAKE = b"\x16"
_MAX_HELLO_BYTES = 64 << 10


class _Reader:
    """Lets OpenSSL do the parsing, and stops it as soon as it has the name."""

    def __init__(self) -> None:
        self.name: str | None = None
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.minimum_version = ssl.TLSVersion.MINIMUM_SUPPORTED
        self.context.sni_callback = self._note

    def _note(self, _: object, name: str | None, __: object) -> int:
        self.name = name
        return ssl.ALERT_DESCRIPTION_ACCESS_DENIED


_reader = _Reader()


async def peek_server_name(stream: SocketStream) -> str | None:
    """Returns the server name (SNI) in a TLS client's hello, or None if there is none.

    It waits for the client's first bytes, and leaves them unread.
    """
    seen = data = await stream.read()
    name = None
    if seen.startswith(_HANDSHAKE):
        incoming = ssl.MemoryBIO()
        tls = _reader.context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
        with suppress(ssl.SSLError):
            while data:
                incoming.write(data)
                _reader.name = None
                try:
                    tls.do_handshake()
                except ssl.SSLWantReadError:
                    if len(seen) > _MAX_HELLO_BYTES:
                        raise ConnectionResetError from None
                finally:
                    name = _reader.name
                data = await stream.read()
                seen += data
    stream.unread(seen)
    return name
