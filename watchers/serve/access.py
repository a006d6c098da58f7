"""Who may read and who may change. By default: anyone on this host, and nobody."""

import hmac
import ipaddress
import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from rollbook.discovery._support.secrets import bearer
from rollbook.discovery._support.telemetry import log
from rollbook.discovery.errors import InvalidInput

MIN_TOKEN_LENGTH = 16


@dataclass(frozen=True, kw_only=True)
class Access:
    read_token: str | None = field(default=None, repr=False)
    control_token: str | None = field(default=None, repr=False)
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None

    def __post_init__(self) -> None:
        for token in filter(None, (self.read_token, self.control_token)):
            bearer(token)
            if len(token.strip()) < MIN_TOKEN_LENGTH:
                raise InvalidInput(f"a token needs at least {MIN_TOKEN_LENGTH} characters; try: openssl rand -hex 16")
        if self.read_token and self.may_control(self.read_token):
            raise InvalidInput("ROLLBOOK_CONTROL_TOKEN must differ from ROLLBOOK_TOKEN")
        if bool(self.tls_cert) != bool(self.tls_key) or (self.tls_client_ca and not self.tls_cert):
            raise InvalidInput("--tls-cert and --tls-key go together, and --tls-client-ca needs both")

    @property
    def is_open(self) -> bool:
        return not (self.read_token or self.tls_client_ca)

    def check_address(self, address: str) -> None:
        if is_loopback(address.rpartition(":")[0]):
            return
        if self.is_open:
            raise InvalidInput(f"other hosts can reach {address}, so it needs ROLLBOOK_TOKEN or --tls-client-ca")
        if not self.tls_cert:
            log.warning("%s has no TLS, so tokens cross the network in the clear", address)

    def may_read(self, token: str) -> bool:
        return not self.read_token or _same(token, self.read_token) or self.may_control(token)

    def may_control(self, token: str) -> bool:
        return bool(self.control_token and _same(token, self.control_token))

    def for_http(self) -> ssl.SSLContext | None:
        if not self.tls_cert:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.tls_cert, self.tls_key, password="")
            if self.tls_client_ca:
                context.load_verify_locations(self.tls_client_ca)
                context.verify_mode = ssl.CERT_REQUIRED
        except OSError as error:
            raise InvalidInput(f"the TLS files can't be used: {error.strerror}") from None
        return context

    def for_grpc(self) -> grpc.ServerCredentials | None:
        if not (self.tls_cert and self.tls_key and self.for_http()):  # Which names a bad file, as gRPC doesn't.
            return None
        ca = self.tls_client_ca.read_bytes() if self.tls_client_ca else None
        return grpc.ssl_server_credentials([(self.tls_key.read_bytes(), self.tls_cert.read_bytes())], ca, bool(ca))


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host == "localhost"


def bearer_token(header: str) -> str:
    scheme, _, token = header.partition(" ")
    return token if scheme.lower() == "bearer" else ""


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.strip().encode(errors="replace"), expected.strip().encode())
