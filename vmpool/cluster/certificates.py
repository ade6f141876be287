"""Sets up mutual TLS between nodes.

Each derives the same authority from the secret, and signs its own key.
"""

import datetime
import ssl

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.x509.oid import NameOID

from vmpool.cluster.secret import Secret
from vmpool.host.syscalls import memfd_create

_AUTHORITY = "vmpool cluster"
# Keys last one run, so no clock has a say.
_EVER = (datetime.datetime(1970, 1, 2), datetime.datetime(9999, 12, 31))
_PEM = serialization.Encoding.PEM


def server_name(tag: str) -> str:
    """Returns a node's name in TLS, so that a call never reaches a node that took over its address."""
    return f"n{tag}.vmpool.invalid"


def contexts(secret: Secret, tag: str) -> tuple[ssl.SSLContext, ssl.SSLContext]:
    """Returns the TLS contexts for listening and for dialling."""
    signer = Ed25519PrivateKey.from_private_bytes(secret.derive("authority"))
    key = Ed25519PrivateKey.generate()
    authority = _certificate(_AUTHORITY, signer, x509.BasicConstraints(ca=True, path_length=0), signer)
    own = _certificate(tag, key, x509.SubjectAlternativeName([x509.DNSName(server_name(tag))]), signer)
    private = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    pair = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # `ssl` loads a key only from a path.
    with open(memfd_create("certificate"), "wb", buffering=0) as file:
        file.write(private + own)
        for context in pair:
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_verify_locations(cadata=authority.decode())
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    pair[0].num_tickets = 0
    return pair


def _certificate(
    subject: str, key: Ed25519PrivateKey, extension: x509.ExtensionType, signer: Ed25519PrivateKey
) -> bytes:
    issuer, name = (x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, n)]) for n in (_AUTHORITY, subject))
    builder = x509.CertificateBuilder(issuer, name, key.public_key(), x509.random_serial_number(), *_EVER)
    return builder.add_extension(extension, critical=True).sign(signer, None).public_bytes(_PEM)
