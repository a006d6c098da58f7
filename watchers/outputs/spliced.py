"""A snapshot's JSON for a feed, which is asked for again after each change. Only the changed entries are encoded."""

from msgspec import Raw
from msgspec.structs import replace

from ..fleet.entries import KINDS, Entry
from ..fleet.snapshot import Snapshot
from .snapshot_json import Document, encode, entry_document, snapshot_document

_MOST_KEPT = 50_000
_encoded: dict[str, tuple[Entry, Raw]] = {}


def spliced_document(snapshot: Snapshot) -> Document:
    """It encodes to the same bytes as `snapshot_document`."""
    if len(_encoded) > _MOST_KEPT:
        _encoded.clear()
    head = snapshot_document(replace(snapshot, **{section: {} for section in KINDS.values()}))
    sections = zip(KINDS.values(), snapshot._tries(), strict=True)
    return head | {section: [_encode(trie[name]) for name in sorted(trie)] for section, trie in sections}


def _encode(entry: Entry) -> Raw:
    known = _encoded.get(entry.name)
    if known is None or known[0] is not entry:
        known = _encoded[entry.name] = entry, Raw(encode(entry_document(entry)))
    return known[1]
