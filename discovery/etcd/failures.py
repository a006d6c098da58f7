"""What etcd's errors mean. A status code has several meanings there, so the text decides."""

import re

import grpc

from .._support.rpc import CLOSED_AT_ONCE
from ..errors import AccessDenied, Compacted, EtcdError, LeaseNotFound, NoSpace, TooLarge, Unreachable


class LoginNeeded(AccessDenied):
    """The token is missing, expired, or older than a change of roles."""


class Forbidden(AccessDenied):
    """etcd knows the user, whose roles don't cover the keys."""


class AuthDisabled(EtcdError):
    """A login was tried on a cluster that asks for none."""


class FutureRevision(EtcdError):
    """A read names a revision that etcd has not reached."""


class TooManyOps(TooLarge):
    """A transaction has more operations than the server allows."""


_MEANINGS: tuple[tuple[str, type[EtcdError], str], ...] = (
    ("invalid auth token|auth store is old", LoginNeeded, "refused the login token"),
    ("user name is empty", LoginNeeded, "needs a login; set ETCD_AUTH_USERNAME and ETCD_AUTH_PASSWORD"),
    ("authentication is not enabled", AuthDisabled, "has no authentication"),
    ("authentication failed", AccessDenied, "refused the user name or password"),
    ("permission denied", Forbidden, "denied permission; this user's roles don't cover the keys"),
    ("has been compacted", Compacted, "has compacted the revision that was being read"),
    ("is a future revision", FutureRevision, "has not reached the revision that was being read"),
    ("lease not found", LeaseNotFound, "no longer has the lease"),
    ("space exceeded", NoSpace, "is out of space; compact and defragment it, then disarm its alarm"),
    ("too many operations", TooManyOps, "refused a transaction above its --max-txn-ops"),
    ("request is too large|larger than max", TooLarge, "refused a request above its --max-request-bytes"),
    (
        "certificate_verify_failed|peer name .* is not in peer certificate|hostname verification",
        AccessDenied,
        "has a certificate that ETCD_AUTH_CA doesn't vouch for, or that lacks this host name",
    ),
    (
        # Under TLS 1.3 the refusal comes after the handshake, and gRPC reports it as corrupt data.
        "alert_(bad_certificate|unknown_ca|certificate)|failed to connect.*tsi_data_corrupted",
        AccessDenied,
        "refused the client certificate; check ETCD_AUTH_CLIENT_CERT and ETCD_AUTH_CLIENT_KEY",
    ),
    ("wrong_version_number", AccessDenied, "does not speak TLS"),
    ("empty address list|security connector", AccessDenied, "can't be dialled with this certificate and key"),
    ("method not found|unknown service", Unreachable, "is not etcd; if it is `rollbook serve`, use --relay"),
    ("http1.x server", Unreachable, "is not etcd, but a plain HTTP server"),
    ("connection refused", Unreachable, "refused the connection"),
    ("not supported for learner", Unreachable, "is a learner, which serves no clients"),
    ("no leader", Unreachable, "has no leader; its cluster lacks a quorum"),
    (
        CLOSED_AT_ONCE,
        Unreachable,
        "closed the connection at once; if it uses TLS, check the ETCD_AUTH_CA and client certificate",
    ),
)
_REFUSALS = {
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.OUT_OF_RANGE,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
}


def interpret(address: str, text: str, code: grpc.StatusCode | None = None) -> EtcdError:
    for pattern, kind, meaning in _MEANINGS:
        if re.search(pattern, text, re.IGNORECASE):
            return kind(f"etcd at {address} {meaning}")
    if code is grpc.StatusCode.DEADLINE_EXCEEDED:
        return Unreachable(f"etcd at {address} did not answer in time")
    if code is None or code in _REFUSALS:
        return EtcdError(f"etcd at {address} refused: {text}")
    return Unreachable(f"etcd at {address} failed: {text}")
