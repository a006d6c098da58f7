"""How ranks know each other, with nothing secret in etcd.

Each rank makes a certificate and a token that last as long as it does, and publishes the certificate and
the token's hash. A caller trusts only the published certificate, and proves itself with its token.
"""

import hashlib
import hmac
import os
import secrets
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

SERVER_NAME = "rank.rollbook.invalid"
_PROTOCOL = "2"  # Ranks of 0.1.0 publish none.

Contact = Mapping[str, str]


class Identity:
    def __init__(self) -> None:
        self.token = secrets.token_hex(32)
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, SERVER_NAME)])
        # The dates are wide, so that no host's clock can matter.
        first, last = datetime(2000, 1, 1, tzinfo=UTC), datetime(2200, 1, 1, tzinfo=UTC)
        self._certificate = (
            x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), first, last)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]), critical=False)
            .sign(key, hashes.SHA256())
            .public_bytes(serialization.Encoding.PEM)
        )
        secret = key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        self.server_context = _context(ssl.PROTOCOL_TLS_SERVER)
        self.server_context.num_tickets = 0
        with _as_path(self._certificate) as certificate_path, _as_path(secret) as key_path:
            self.server_context.load_cert_chain(certificate_path, key_path)

    def contact(self, address: str) -> dict[str, str]:
        return {
            "address": address,
            "certificate": self._certificate.decode(),
            "token_sha256": _digest(self.token),
            "protocol": _PROTOCOL,
        }


def client_context(contact: Contact) -> ssl.SSLContext:
    context = _context(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=contact["certificate"])
    return context


def is_compatible(contact: Contact) -> bool:
    return contact.get("protocol") == _PROTOCOL


def vouches_for(contact: Contact, token: str) -> bool:
    return hmac.compare_digest(contact.get("token_sha256", "").encode(), _digest(token).encode())


def _context(side: int) -> ssl.SSLContext:
    context = ssl.SSLContext(side)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    return context


@contextmanager
def _as_path(data: bytes) -> Iterator[str]:
    """`ssl` takes a key only from a path. A pipe keeps it off the disk."""
    reading, writing = os.pipe()
    with open(reading, "rb"):
        with open(writing, "wb") as pipe:
            pipe.write(data)
        yield f"/dev/fd/{reading}"


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
