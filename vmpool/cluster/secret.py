"""Holds the cluster's secret, and encrypts all that NATS is given. docs/cluster.md gives the format."""

import hmac
import os
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from vmpool.errors import HostError
from vmpool.text import decode_file

_VERSION = b"\1"
_SALT_BYTES = 24
# Each value has a key of its own.
_NONCE = bytes(12)
_SHORTEST = 32
_MAX_FILE_BYTES = 4096


class DecryptionError(Exception):
    """Says that a value was changed or moved, or was encrypted with another secret or by a newer vmpool."""


def read_line(path: str, key: str) -> str:
    """Reads a file of one line, which the configuration names under `key`."""
    try:
        with Path(path).open("rb") as file:
            text = decode_file(raw := file.read(_MAX_FILE_BYTES + 1)).strip()
    except OSError as error:
        raise HostError(f"Cannot read {key} ({path}): {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        text = ""
    if not text or not text.isprintable() or len(raw) > _MAX_FILE_BYTES:
        raise HostError(f"{key} ({path}) must hold one line of text, of at most {_MAX_FILE_BYTES} bytes.")
    return text


class Secret:
    """Derives every key from the cluster's one secret."""

    def __init__(self, text: str, cluster: str) -> None:
        if len(text) < _SHORTEST:
            raise HostError(
                f"cluster.secret_file holds fewer than {_SHORTEST} characters. "
                "Fill it with `openssl rand -hex 32`, and copy it to every node."
            )
        self._root = hmac.digest(text.encode(), f"vmpool cluster {cluster}".encode(), "sha256")

    def derive(self, use: str, data: bytes = b"") -> bytes:
        """Returns a key for one use."""
        return hmac.digest(hmac.digest(self._root, use.encode(), "sha256"), data, "sha256")

    def name_for(self, data: bytes) -> str:
        """Returns a name that tells NATS nothing of the data."""
        return self.derive("name", data)[:16].hex()

    def seal(self, location: str, data: bytes) -> bytes:
        """Encrypts and authenticates a value, so that it opens only at this location."""
        salt = os.urandom(_SALT_BYTES)
        return _VERSION + salt + AESGCM(self.derive("seal", salt)).encrypt(_NONCE, data, location.encode())

    def unseal(self, location: str, sealed: bytes) -> bytes:
        """Decrypts a value, or raises DecryptionError."""
        salt, body = sealed[1 : 1 + _SALT_BYTES], sealed[1 + _SALT_BYTES :]
        if not sealed.startswith(_VERSION):
            raise DecryptionError
        try:
            return AESGCM(self.derive("seal", salt)).decrypt(_NONCE, body, location.encode())
        except InvalidTag:
            raise DecryptionError from None
