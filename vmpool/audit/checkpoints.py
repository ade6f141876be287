"""Signs and checks checkpoints, which state where the chain stands."""

from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from vmpool.audit.chain import VERSION, Record, timestamp
from vmpool.errors import HostError
from vmpool.host.files import write_secret

KEY_FILE = "key-1.pem"


def _statement(record: Record) -> bytes:
    return "vmpool-audit-{} {through} {head} {first} {time}".format(VERSION, **record).encode()


class Signer:
    """A signer holds the log's Ed25519 key, and creates it on first use."""

    def __init__(self, directory: Path) -> None:
        if not (path := directory / KEY_FILE).exists():
            pem = Ed25519PrivateKey.generate().private_bytes(
                serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            )
            write_secret(path, pem)
        key = None
        with suppress(ValueError, TypeError, UnsupportedAlgorithm):
            key = serialization.load_pem_private_key(path.read_bytes(), None)
        if not isinstance(key, Ed25519PrivateKey):
            raise HostError(f"{path} is damaged. Restore it, or move {directory} away to start a new log.")
        self._key = key
        self.public = key.public_key().public_bytes_raw().hex()

    def checkpoint(self, through: int, head: str, first: int) -> Record:
        """Returns a signed record which states that record `through` has the hash `head`.

        `first` is the oldest record that the log is to keep.
        """
        record: Record = {
            "time": timestamp(),
            "type": "checkpoint",
            "through": through,
            "head": head,
            "first": first,
        }
        return record | {"key": self.public, "signature": self._key.sign(_statement(record)).hex()}


def is_signed(record: Record, key: str) -> bool:
    """Returns whether a checkpoint is well formed and signed by the public key `key`."""
    with suppress(InvalidSignature, ValueError, TypeError, KeyError):
        public = Ed25519PublicKey.from_public_bytes(bytes.fromhex(key))
        public.verify(bytes.fromhex(record["signature"]), _statement(record))
        return record["key"] == key and type(record["through"]) is type(record["first"]) is int
    return False
