"""Puts secrets into requests, and keeps them out of what comes back."""

import base64
import binascii
import re
from dataclasses import dataclass, field

from vmpool.gateway.messages import SecretSettings
from vmpool.policy.hosts import Host
from vmpool.policy.rules import Rule, parse_rule

Headers = list[tuple[bytes, bytes]]

_ASK_FOR_COMPRESSION = (b"accept-encoding", b"sec-websocket-extensions")
_PRINTABLE = bytes(range(0x20, 0x7F))


@dataclass(frozen=True)
class Secret:
    """A secret is a value that replaces its placeholder in one header, in requests to certain hosts."""

    hosts: list[Rule]
    header: bytes
    placeholder: bytes
    value: bytes = field(repr=False)

    @classmethod
    def parse(cls, fields: SecretSettings) -> "Secret":
        """Builds a secret from the settings that the daemon sent."""
        return cls(
            hosts=[parse_rule(text) for text in fields["hosts"]],
            header=fields["header"].lower().encode(),
            placeholder=fields["placeholder"].encode(),
            value=fields["value"].encode(),
        )

    def is_for(self, host: Host, port: int) -> bool:
        """Returns whether the secret may be sent to a destination."""
        return any(rule.matches_host(host) and port in rule.ports for rule in self.hosts)


def basic_credentials(value: bytes) -> bytes | None:
    """Decodes the value of a Basic authorization header. Returns None for any other value."""
    scheme, _, encoded = value.partition(b" ")
    try:
        return base64.b64decode(encoded.strip(), validate=True) if scheme.lower() == b"basic" else None
    except binascii.Error:
        return None


class Mask:
    """A mask overwrites secrets' values with as many asterisks, so that no length changes."""

    def __init__(self, values: list[bytes]) -> None:
        self._values = sorted(set(values), key=len, reverse=True)
        self._held = b""

    def apply(self, data: bytes) -> bytes:
        """Masks data that is complete, such as a header."""
        for value in self._values:
            data = data.replace(value, b"*" * len(value))
        return data

    def feed(self, data: bytes) -> bytes:
        """Masks the next chunk of a stream, and holds back an ending that could be the start of a value.

        What is held must not depend on the values' text, or a guest could guess them byte by byte from where
        a response is cut. A value is printable, so a chunk that ends a line is never held.
        """
        if not self._values:
            return data
        data = self.apply(self._held + data)
        ending = data[max(0, len(data) - len(self._values[0]) + 1) :]
        cut = len(data) - len(ending) + len(ending.rstrip(_PRINTABLE))
        self._held = data[cut:]
        return data[:cut]

    def flush(self) -> bytes:
        """Returns what `feed` still holds back, at the end of the stream."""
        held, self._held = self._held, b""
        return held


def inject_secrets(secrets: list[Secret], headers: Headers) -> tuple[Headers, Mask]:
    """Replaces each placeholder in its secret's header, also inside Basic credentials.

    Returns the new headers, and the mask for the response.
    """
    sent = [secret.value for secret in secrets]
    filled = []
    for name, value in headers:
        values = {secret.placeholder: secret.value for secret in secrets if secret.header == name.lower()}
        if values:
            credentials = basic_credentials(value)
            if credentials and (real := _replace(values, credentials)) != credentials:
                sent.append(base64.b64encode(real))
                value = b"Basic " + sent[-1]
            else:
                value = _replace(values, value)
        filled.append((name, value))
    if filled != headers:
        # A server that echoes its request must do so in a form that the mask can read.
        filled = [header for header in filled if header[0].lower() not in _ASK_FOR_COMPRESSION]
        filled.append((b"Accept-Encoding", b"identity"))
    return filled, Mask(sent)


def _replace(values: dict[bytes, bytes], text: bytes) -> bytes:
    pattern = b"|".join(map(re.escape, sorted(values, key=len, reverse=True)))
    return re.sub(pattern, lambda match: values[match[0]], text, count=4)
