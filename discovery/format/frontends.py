"""What a process that routes requests says of itself."""

from collections.abc import Iterable

import msgspec
from msgspec import Struct

from .._support.decoding import decode
from .keys import parse_scope
from .records import FORMAT, check_format

EVERY_WORKER = "*"
MAX_NAME = 200
_MOST_USED_BYTES = 32 * 1024


class Frontend(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Anything that picks workers for requests."""

    id: str
    kind: str
    """`pool`, `router`, `serve`, `envoy`, `grpc`, `subscriber` or `poller`."""
    host: str = ""
    name: str = ""
    scope: str = ""
    applied: int = 0
    """It sends no new request to a worker that had left service by this revision of etcd."""
    using: frozenset[str] = frozenset()
    """The workers that have left service and still have requests from it, and their groups."""
    silent: bool = False
    """The process that speaks for it has lost touch with it, or is stopping."""

    def __str__(self) -> str:
        return " ".join(filter(None, (self.kind, self.name, self.host and f"on {self.host}")))


class FrontendRecord(Struct, frozen=True, kw_only=True, omit_defaults=True):
    format: int
    frontends: tuple[Frontend, ...] = ()
    """The process itself, and then those that it speaks for. It is empty just before a delete in order."""
    keeps_marks: bool = False
    """It lifts expired holds, and takes a cordoned Dynamo worker out again when that puts its instance back."""


SIGNED_OFF = FrontendRecord(format=FORMAT)

_records = msgspec.json.Decoder(FrontendRecord)


def read_frontend_record(value: bytes) -> FrontendRecord:
    record = decode(_records, value)
    check_format(record.format)
    for scope in {each.scope for each in record.frontends}:
        parse_scope(scope)
    return record


def bounded(using: Iterable[str]) -> frozenset[str]:
    """Too many names to store stand for every worker."""
    names = frozenset(using)
    return names if sum(len(name.encode()) + 4 for name in names) <= _MOST_USED_BYTES else frozenset([EVERY_WORKER])
