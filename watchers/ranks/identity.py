"""How ranks know each other, with nothing secret in etcd.

Each rank makes a certificate and a token that last as long as it does, and publishes the certificate and
the token's hash. A caller trusts only the published certificate, and proves itself with its token.
"""

import hashlib
import hmac
import secrets
from collections.abc import Mapping
from datetime import UTC, datetime

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

SERVER_NAME = "rank.rollbook.invalid"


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
        self._key = key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )

    @property
    def server_credentials(self) -> grpc.ServerCredentials:
        """Not kept, since gRPC would run for as long as they live, and a forked child could not use it."""
        return grpc.ssl_server_credentials([(self._key, self._certificate)])

    def contact(self, address: str) -> dict[str, str]:
        return {"address": address, "certificate": self._certificate.decode(), "token_sha256": _digest(self.token)}


def vouches_for(contact: Mapping[str, str], token: str) -> bool:
    return hmac.compare_digest(contact.get("token_sha256", "").encode(), _digest(token).encode())


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
