"""Entries inside `Update` messages. One entry that can't be carried spoils no other."""

from collections.abc import Callable
from typing import Any

from rollbook.discovery.errors import InvalidInput

from ..fleet.entries import KINDS, Entry, Exclusion, Group, Manifest, Worker
from . import discovery_pb2 as pb
from .messages import (
    exclusion_message,
    group_message,
    manifest_message,
    read_exclusion,
    read_group,
    read_manifest,
    read_worker,
    worker_message,
)

# Small enough that encoding one doesn't hold the event loop.
PART_BYTES = 256 * 1024
# With a part's worth of other entries, still within a default client's 4 MiB.
MAX_ENTRY_BYTES = 3584 * 1024

_CODECS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Entry]]] = {
    Worker: (worker_message, read_worker),
    Exclusion: (exclusion_message, read_exclusion),
    Group: (group_message, read_group),
    Manifest: (manifest_message, read_manifest),
}


def entry_update(entry: Entry) -> pb.Update:
    encode, _ = _CODECS[type(entry)]
    fields: dict[str, Any] = {KINDS[type(entry)]: [encode(entry)]}
    update = pb.Update(**fields)
    if (size := update.ByteSize()) > MAX_ENTRY_BYTES:
        reason = f"it takes {size:,} bytes over gRPC, where the limit is {MAX_ENTRY_BYTES:,}"
        return pb.Update(excluded=[pb.Exclusion(name=entry.name, state="invalid", reason=reason)])
    return update


def read_entries(update: pb.Update) -> dict[str, Entry | None]:
    entries: dict[str, Entry | None] = dict.fromkeys(update.removed)
    for kind, section in KINDS.items():
        _, decode = _CODECS[kind]
        for message in getattr(update, section):
            try:
                entry = decode(message)
            except InvalidInput as error:
                entry = Exclusion(message.name, "invalid", f"the relay reads it, but this rollbook can't: {error}")
            entries[entry.name] = entry
    return entries
