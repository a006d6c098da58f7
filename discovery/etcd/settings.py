"""How to reach etcd. The variables are the ones that Dynamo reads, plus a `_FILE` form for secrets."""

import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from .._support.addresses import asks_for_tls, parse_address
from .._support.secrets import pem_from_env, secret_from_env
from .._support.timing import DEFAULT_TIMING, Timing
from ..errors import InvalidInput


def _seconds_from_env(variable: str, default: float) -> float:
    text = os.environ.get(variable, "").strip()
    if text and not (re.fullmatch(r"\d+(\.\d+)?", text) and float(text) > 0):
        raise InvalidInput(f"{variable} is {text!r}; it must be a positive number of seconds")
    return float(text) if text else default


def start_timeout(default: float) -> float:
    return _seconds_from_env("ETCD_STARTUP_CONNECT_TIMEOUT_SECONDS", default)


@dataclass(frozen=True, kw_only=True)
class Credentials:
    """A login for etcd, and its TLS files as PEM text."""

    username: str | None = None
    password: str | None = field(default=None, repr=False)
    ca: bytes | None = field(default=None, repr=False)
    cert: bytes | None = field(default=None, repr=False)
    key: bytes | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if (self.username is None) != (self.password is None):
            raise InvalidInput("a user name and a password go together; only one of them is set")
        if (self.cert is None) != (self.key is None):
            raise InvalidInput("a client certificate and its key go together; only one of them is set")

    @classmethod
    def from_env(cls) -> "Credentials":
        return cls(
            username=secret_from_env("ETCD_AUTH_USERNAME"),
            password=secret_from_env("ETCD_AUTH_PASSWORD"),
            ca=pem_from_env("ETCD_AUTH_CA"),
            cert=pem_from_env("ETCD_AUTH_CLIENT_CERT"),
            key=pem_from_env("ETCD_AUTH_CLIENT_KEY"),
        )


@dataclass(frozen=True)
class Caching:
    """Where watches keep their views."""

    folder: Path
    max_age: float

    @classmethod
    def resolve(cls, folder: str | Path | None) -> "Caching | None":
        """None asks the environment, and an empty name means no cache."""
        if folder is None:
            folder = os.environ.get("ROLLBOOK_CACHE_DIR", "").strip()
        if not folder:
            return None
        return cls(Path(os.path.expanduser(folder)).absolute(), _seconds_from_env("ROLLBOOK_CACHE_MAX_AGE", 24 * 3600))


@dataclass(frozen=True, kw_only=True)
class Settings:
    """All that a connection needs, checked. Only the credentials can change later."""

    addresses: tuple[str, ...]
    https: bool
    timeout: float
    lease_ttl: int
    key_prefix: str
    given_credentials: Credentials | None
    caching: Caching | None
    timing: Timing

    @classmethod
    def resolve(
        cls,
        endpoints: str | None = None,
        *,
        timeout: float | None = None,
        key_prefix: str | None = None,
        credentials: Credentials | None = None,
        cache_dir: str | Path | None = None,
        timing: Timing = DEFAULT_TIMING,
    ) -> "Settings":
        """Arguments first, then the environment, then the defaults."""
        listed = (endpoints or os.environ.get("ETCD_ENDPOINTS", "")).replace(",", " ").split()
        if timeout is None:
            timeout = start_timeout(120)
        if key_prefix is None:
            key_prefix = os.environ.get("ROLLBOOK_KEY_PREFIX", "")
        return cls(
            addresses=tuple(dict.fromkeys(parse_address(each, 2379) for each in listed or ["localhost"])),
            https=any(map(asks_for_tls, listed)),
            timeout=timeout,
            lease_ttl=math.ceil(_seconds_from_env("ETCD_LEASE_TTL", 10)),
            key_prefix=key_prefix.rstrip("/") + "/" if key_prefix else "",
            given_credentials=credentials,
            caching=Caching.resolve(cache_dir),
            timing=timing,
        )

    def credentials(self) -> Credentials:
        """Read anew for each connection and login, so that rotated files take effect."""
        return self.given_credentials or Credentials.from_env()

    def tls(self) -> grpc.ChannelCredentials | None:
        given = self.credentials()
        if self.https or given.ca or given.cert:
            return grpc.ssl_channel_credentials(given.ca, given.key, given.cert)
        return None
