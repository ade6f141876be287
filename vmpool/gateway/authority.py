"""Issues the certificates with which the gateway intercepts TLS to the hosts that get secrets."""

import datetime
import ssl
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from vmpool.errors import HostError, host_error
from vmpool.host.files import write_secret
from vmpool.host.syscalls import memfd_create

_FILE = "authority-1.pem"
"""The number is the format's version: a PKCS #8 key, and then its certificate."""
_NAME = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "vmpool gateway")])
_DAY = datetime.timedelta(days=1)
_MAX_CONTEXTS = 256
_KEY_USAGES = (
    "digital_signature content_commitment key_encipherment data_encipherment key_agreement key_cert_sign "
    "crl_sign encipher_only decipher_only"
)


def _certificate_builder(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, days: int, use: str
) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    return (
        x509.CertificateBuilder(_NAME, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - _DAY)
        .not_valid_after(now + days * _DAY)
        .add_extension(x509.KeyUsage(**{name: name == use for name in _KEY_USAGES.split()}), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _as_pem(key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> str:
    pem, unlocked = serialization.Encoding.PEM, serialization.NoEncryption()
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, unlocked)
    return (private + certificate.public_bytes(pem)).decode()


def create() -> str:
    """Returns a new certificate authority as PEM: its private key, and then its certificate."""
    key = ec.generate_private_key(ec.SECP256R1())
    builder = _certificate_builder(_NAME, key, 20 * 365, "key_cert_sign")
    builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
    return _as_pem(key, builder.sign(key, hashes.SHA256()))


def load_or_create(state_dir: Path) -> str:
    """Returns the host's certificate authority as PEM, and creates it on first use.

    It is stored, since sandboxes that outlive the daemon go on trusting it.
    """
    path = state_dir / _FILE
    try:
        if not path.exists():
            write_secret(path, create().encode())
        pem = path.read_text()
        Authority(pem)
    except OSError as error:
        raise host_error(error, "keep the gateway's certificate authority") from None
    except ValueError:
        raise HostError(f"{path} is damaged. Remove it; running sandboxes then lose their secrets.") from None
    return pem


def certificate_of(pem: str) -> str:
    """Returns an authority's certificate without its private key."""
    return x509.load_pem_x509_certificate(pem.encode()).public_bytes(serialization.Encoding.PEM).decode()


class Authority:
    """An authority signs a certificate for any host name, and caches each for the day."""

    def __init__(self, pem: str) -> None:
        key = serialization.load_pem_private_key(pem.encode(), None)
        if not isinstance(key, ec.EllipticCurvePrivateKey) or not certificate_of(pem):
            raise ValueError("not an authority")
        self._key = key
        self._contexts: dict[tuple[str, datetime.date], ssl.SSLContext] = {}

    def context_for(self, name: str) -> ssl.SSLContext:
        """Returns a context that serves TLS as `name`."""
        today = name, datetime.date.today()
        if today not in self._contexts:
            if len(self._contexts) >= _MAX_CONTEXTS:
                del self._contexts[next(iter(self._contexts))]
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.set_alpn_protocols(["http/1.1"])
            # `ssl` loads a key only from a path.
            with open(memfd_create("certificate"), "w") as file:
                file.write(self._issue(name))
                file.flush()
                context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
            self._contexts[today] = context
        return self._contexts[today]

    def _issue(self, name: str) -> str:
        key = ec.generate_private_key(ec.SECP256R1())
        subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name[-64:])])
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        builder = (
            _certificate_builder(subject, key, 30, "digital_signature")
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(issuer, critical=False)
        )
        return _as_pem(key, builder.sign(self._key, hashes.SHA256()))
