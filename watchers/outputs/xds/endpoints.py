"""One worker as an xDS endpoint, or the reason why a client can't call it."""

import ipaddress
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from ...fleet.entries import Worker
from ..http_workers import is_ip, locate, speaks_grpc
from ..routes import ANSWERING_ROLES
from . import xds_pb2 as pb
from .envoy import WANTS_TLS

Addresses = Mapping[str, Sequence[str]]
"""The IP addresses of host names. xDS takes no names, and a client refuses a whole update that has one."""


class Audience(NamedTuple):
    """All that a client's resources depend on, beside its view."""

    kind: Literal["envoy", "grpc"]
    has_engine_ca: bool = False
    has_sessions: bool = False
    role: str | None = None
    """The one that its selector asks for."""


class Endpoint(NamedTuple):
    sockets: tuple[tuple[str, int], ...]
    encoded: bytes
    """As part of a locality."""


def objection(worker: Worker, audience: Audience) -> str:
    """Why such a client can't call the worker, whatever its host's address is. Empty if it can."""
    location = locate(worker.url)
    if worker.role not in ((audience.role,) if audience.role else ANSWERING_ROLES):
        return f"a {worker.role} worker can't answer by itself"
    if location is None:
        return "its URL is not plain HTTP or HTTPS"
    if speaks_grpc(worker) != (audience.kind == "grpc"):
        return f"it {'lacks' if audience.kind == 'grpc' else 'has'} the label protocol=grpc"
    if location.path:
        return "its URL has a path, which xDS can't give to one endpoint"
    if location.scheme == "https" and audience.kind == "envoy":
        if not audience.has_engine_ca:
            return "it speaks HTTPS, and the bootstrap was made without --engine-ca"
        if is_ip(location.host):
            return "it speaks HTTPS, and Envoy checks its certificate only against a host name"
    return ""


def endpoint_of(worker: Worker, audience: Audience, addresses: Addresses) -> Endpoint | None:
    """None while its host name has no address."""
    location = locate(worker.url)
    ips = location and ([location.host] if is_ip(location.host) else addresses.get(location.host))
    if not (location and ips):
        return None
    sockets = tuple([(_canonical(ip), location.port) for ip in ips])
    entry = (locality := pb.LocalityLbEndpoints()).lb_endpoints.add()
    for place, socket in enumerate(sockets):
        address = (entry.endpoint.additional_addresses.add() if place else entry.endpoint).address.socket_address
        address.address, address.port_value = socket
    if audience.kind == "envoy":
        # It becomes the Host header, and under TLS the name that the certificate must have.
        entry.endpoint.hostname = location.host if location.scheme == "https" else location.authority
        if location.scheme == "https":
            entry.metadata.filter_metadata["envoy.transport_socket_match"].CopyFrom(WANTS_TLS)
    return Endpoint(sockets, locality.SerializeToString())


def _canonical(ip: str) -> str:
    """Only an IPv6 address has several spellings."""
    return str(ipaddress.ip_address(ip.strip("[]"))) if ":" in ip else ip
