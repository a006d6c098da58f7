"""JSON for a feed, which is asked for again after each change. Only the changed entries are encoded."""

from collections.abc import Callable
from typing import TypeVar

from msgspec import Raw
from msgspec.structs import replace

from ..fleet.entries import KINDS, Entry
from ..fleet.snapshot import Snapshot
from .snapshot_json import Document, encode, entry_document, snapshot_document

E = TypeVar("E", bound=Entry)

_MOST_KEPT = 50_000


def encoded_once(document_of: Callable[[E], Document]) -> Callable[[E], Raw]:
    """The document's JSON, which is kept for as long as the entry is the same object."""
    kept: dict[str, tuple[E, Raw]] = {}

    def encoded(entry: E) -> Raw:
        known = kept.get(entry.name)
        if known is None or known[0] is not entry:
            if len(kept) > _MOST_KEPT:
                kept.clear()
            known = kept[entry.name] = entry, Raw(encode(document_of(entry)))
        return known[1]

    return encoded


_entry_json = encoded_once(entry_document)


def spliced_document(snapshot: Snapshot) -> Document:
    """It encodes to the same bytes as `snapshot_document`."""
    head = snapshot_document(replace(snapshot, **{section: {} for section in KINDS.values()}))
    sections = zip(KINDS.values(), snapshot._tries(), strict=True)
    return head | {section: [_entry_json(trie[name]) for name in sorted(trie)] for section, trie in sections}
