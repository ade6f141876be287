"""Loads the listener's certificate, which a reload replaces."""

import ssl

from vmpool.config import ServerConfig
from vmpool.errors import HostError


def load_tls(server: ServerConfig) -> ssl.SSLContext:
    """Loads the certificate and its key into a server's context. It blocks."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.set_alpn_protocols(["http/1.1"])
    try:
        # Without a password, OpenSSL would ask for one at the terminal.
        context.load_cert_chain(server.tls_cert or "", server.tls_key, password="")
    except ssl.SSLError as error:
        problem = "do not belong together" if "MISMATCH" in str(error) else "are not PEM, or have a password"
        raise HostError(f"server.tls_cert and server.tls_key {problem}. Correct them.") from None
    except OSError as error:
        raise HostError(
            f"Cannot read server.tls_cert or server.tls_key: {error.strerror}. Check the paths."
        ) from None
    return context


class Certificate:
    """Switches each new TLS connection to the `current` context."""

    def __init__(self, server: ServerConfig) -> None:
        self.current = self.listening = load_tls(server)
        self.listening.sni_callback = self._use_current

    def _use_current(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        connection.context = self.current
