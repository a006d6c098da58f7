"""The fields of a stored lifecycle that are about the writing, not the worker. No entry of a snapshot holds them."""

import hashlib
from contextlib import suppress

import msgspec
from msgspec import Raw, Struct

from .._support.decoding import UNREADABLE, raw_fields
from .holds import merged
from .records import Lifecycle, Mark


class Claim(Struct, frozen=True, omit_defaults=True, gc=False):
    """What tells the newer of two registrars without a clock. It stays the same when a lost lease is replaced."""

    lease: str
    """The registrar's first lease, in hex."""
    revision: int
    """etcd's, just before the registrar's first write."""
    replaces: str = ""
    """The `lease` of the claim that it took the id from."""
    age: float = 0
    """Seconds from its first write until it last repaired a record that a rival had added a space to."""


class KeptMark(Struct, frozen=True, gc=False):
    """A mark that etcd lost, and that its worker remembers."""

    id: str
    mark: Mark


class Notes(Struct, frozen=True, omit_defaults=True, gc=False):
    claim: Claim | None = None
    seniority: int = 0
    """Of two members with one rank, the higher is the newer. No clock goes into it. 0 is none."""
    hidden_adapters: frozenset[str] = frozenset()
    """The digests of stored adapters that don't count, during a change that takes several transactions."""
    kept_mark: KeptMark | None = None
    mark_revision: int = 0
    """When the mark that the worker knows was written. A lifecycle from before that shows a restore."""


_NO_NOTES = Notes()
_notes = msgspec.json.Decoder(Notes)


def read_notes(lifecycle: bytes) -> Notes:
    with suppress(*UNREADABLE):
        return _notes.decode(lifecycle)
    return _NO_NOTES


def seniority_of(lifecycle: bytes) -> int:
    return (read_notes(lifecycle) if b'"seniority"' in lifecycle else _NO_NOTES).seniority


def hidden_adapters(lifecycle: bytes) -> frozenset[str]:
    """Nearly every record has none, and is not parsed for them."""
    return (read_notes(lifecycle) if b'"hidden_adapters"' in lifecycle else _NO_NOTES).hidden_adapters


def kept_mark(lifecycle: bytes) -> KeptMark | None:
    return (read_notes(lifecycle) if b'"kept_mark"' in lifecycle else _NO_NOTES).kept_mark


def holds_no_worker(lifecycle: Lifecycle, kept: KeptMark | None) -> bool:
    """Whether the record is only what a worker has left behind: its last words, or a mark that it had kept."""
    return bool(lifecycle.left_behind or (kept and not lifecycle.incarnation))


def effective_mark(stored: Mark | None, kept: KeptMark | None) -> Mark | None:
    """The mark that counts. Storing it, edited or not, absorbs the kept one."""
    if kept is None or (stored and stored.absorbed == kept.id):
        return stored
    return msgspec.structs.replace(merged(stored, kept.mark), absorbed=kept.id)


def with_note(lifecycle: bytes, name: str, value: object) -> bytes:
    """The record with this note set, or without it if the value is empty."""
    fields = raw_fields.decode(lifecycle)
    fields.pop(name, None)
    if value:
        fields[name] = Raw(msgspec.json.encode(value, order="deterministic"))
    return msgspec.json.encode(fields)


def adapter_digest(suffix: str) -> str:
    """Short, so that the most adapters that a worker can have fit in one request beside the largest card."""
    return hashlib.sha256(suffix.encode()).hexdigest()[:12]
