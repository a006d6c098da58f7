"""Writing a mark so that a newer rollbook's fields survive."""

import msgspec
from msgspec import Raw

from .._support.decoding import raw_fields
from ..errors import InvalidInput
from .records import Hold, Mark, own_record, rewritten

MAX_MARK_BYTES = 64 * 1024


def mark_record(mark: Mark, previous: bytes) -> bytes:
    """It keeps the fields of the previous record, and of its holds, that we don't know."""
    record = own_record(mark)
    if previous:
        fields = raw_fields.decode(rewritten(previous, mark))
        if mark.holds:
            before = msgspec.json.decode(previous, type=_RawHolds).holds
            holds = {name: Raw(_hold_record(hold, before.get(name))) for name, hold in sorted(mark.holds.items())}
            fields["holds"] = Raw(msgspec.json.encode(holds))
        record = msgspec.json.encode(fields)
    if len(record) > MAX_MARK_BYTES:
        raise InvalidInput(f"the taints, holds and reasons take {len(record):,} bytes; the limit is {MAX_MARK_BYTES:,}")
    return record


def _hold_record(hold: Hold, previous: Raw | None) -> bytes:
    return rewritten(bytes(previous or b""), hold)


class _RawHolds(msgspec.Struct):
    holds: dict[str, Raw] = {}
