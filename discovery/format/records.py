"""The four stored records. Instances and cards are Dynamo's; lifecycles and marks are ours."""

import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from .._support.decoding import decode, raw_fields
from ..errors import InvalidInput
from .cards import U32, U64, Role
from .frozen import NOTHING, freeze
from .keys import split_name
from .membership import Membership
from .stored_card import StoredCard, read_card

FORMAT = 1

State = Literal["starting", "ready", "unhealthy", "paused", "draining", "gone"]
# Seconds since 1970, within what a date can show.
Time = Annotated[float, Meta(ge=0, le=1e11)]
MIN_WEIGHT, MAX_WEIGHT = 0.001, 1000
Weight = Annotated[float, Meta(ge=MIN_WEIGHT, le=MAX_WEIGHT)]


class LastWords(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """How an engine last ended unasked. They hold nothing of its command or its output."""

    exit_status: Annotated[int, Meta(ge=0, le=255)] | None = None
    """As a shell gives it: above 128 for a signal. None if the sidecar did not launch the engine."""
    time: Time = 0
    crashes: U32 = 1
    """In a row, each within an hour of the one before."""
    model: str = ""
    """Empty if the engine never told it."""
    role: Role = "aggregated"
    url: str = ""
    group: str = ""
    """Its group's full name. A headless member has no model but its group's."""

    def __str__(self) -> str:
        again = f", {self.crashes:,} times in a row" * (self.crashes > 1)
        if self.exit_status is None:
            return f"its engine ended undrained, with an unknown exit status{again}"
        if self.exit_status == 0:
            return f"its engine ended unasked, with exit status 0{again}"
        named = next((f" ({each.name})" for each in signal.Signals if each == self.exit_status - 128), "")
        return f"its engine crashed with exit status {self.exit_status}{named}{again}"


class Lifecycle(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """What a worker that rollbook registered says of itself."""

    format: int
    state: State
    reason: str = ""
    since: Time = 0
    url: str = ""
    incarnation: str = ""
    """Changes when the worker's process or engine restarts."""
    claimed: Annotated[int, Meta(ge=0, le=2**53)] = 0
    """When the registrar took this id, in microseconds. Of two registrars, the later one owns it."""
    taints: frozenset[str] = frozenset()
    """The worker's own, apart from an operator's and the topology's."""
    labels: Mapping[str, str] = NOTHING
    topology: Mapping[str, str] = NOTHING
    """Where it stands, for selectors, until it has a card that says so."""
    group: Membership | None = None
    counts_requests: bool = False
    """Whether `in_flight` will be reported while the worker is cordoned."""
    in_flight: U32 | None = None
    counted_for: Time | None = None
    """The `recount` of its mark that `in_flight` is newer than. None where the worker takes no such questions."""
    restartable: bool = False
    """Its sidecar launched the engine, and restarts it when the mark asks for that."""
    weight: Weight = 1.0
    finishing: bool = False
    """It has left service unplanned, and yet its engine may still finish the requests that it has."""
    caveats: tuple[str, ...] = ()
    """What its sidecar can't see on this engine."""
    last_words: LastWords | None = None

    @property
    def left_behind(self) -> LastWords | None:
        """The last words, if the record is nothing more: no process stands behind one with no incarnation."""
        return None if self.incarnation else self.last_words

    @property
    def signs_off_cards_first(self) -> bool:
        """Release 0.1.0 deletes them last, as an expiring lease does."""
        return self.counted_for is not None

    def __post_init__(self) -> None:
        if self.labels is not NOTHING or self.topology is not NOTHING:
            freeze(self, "labels", "topology")


LeaseId = Annotated[str, Meta(pattern="^[0-7]?[0-9a-f]{0,15}$")]


class Hold(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """One reason for a worker to stay out of service."""

    by: str = ""
    since: Time = 0
    reason: str = ""
    until: Time = 0
    """When it expires. 0 for never."""
    target: str = ""
    """The scope and the selector that it was placed by, so that the same ones find it again."""
    lease: LeaseId = ""
    """Of a running `rollbook restart`, which no other may take the worker from."""


class Mark(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """What an operator has put on a worker."""

    format: int
    cordoned: bool = False
    reason: str = ""
    since: Time = 0
    taints: frozenset[str] = frozenset()
    weight: Weight | None = None
    """In place of the worker's own."""
    edited_by: str = ""
    """Who last changed the taints or the weight, or lifted a hold. One that is placed names its own."""
    own_taints: frozenset[str] = frozenset()
    """For a Dynamo worker: those of `taints` that it had by itself, and keeps when they are lifted."""
    instance: str = ""
    """From release 0.1.0, which deletes a cordoned Dynamo worker's instance: that record, to put back."""
    holds: Mapping[str, Hold] = NOTHING
    drain_since: Time = 0
    """When the last drain began. A change asks every frontend to report."""
    recount: Time = 0
    """When a drain last saw every frontend let go. A change asks the worker to count afresh."""
    restart: str = ""
    """The incarnation that the worker's sidecar is asked to end."""
    rollout: str = ""
    """How far an unfinished `rollbook restart` has come with this worker."""
    lease: LeaseId = ""
    """For a worker that rollbook did not register: its lease, with which its id ends."""
    gone_since: Time = 0
    """When the worker was first seen to be gone."""
    absorbed: str = ""
    """The id of the kept mark, in the worker's lifecycle, that this one has taken in."""

    def __post_init__(self) -> None:
        if self.holds is not NOTHING:
            freeze(self, "holds")


def checked_weight(weight: float) -> float:
    if isinstance(weight, bool) or not isinstance(weight, int | float) or not MIN_WEIGHT <= weight <= MAX_WEIGHT:
        advice = "; to send a worker nothing, cordon it" if weight == 0 else ""
        raise InvalidInput(f"the weight is {weight!r}; it must be a number from {MIN_WEIGHT} to {MAX_WEIGHT:,}{advice}")
    return float(weight)


def is_cordoned(mark: Mark | None) -> bool:
    return mark is not None and mark.cordoned


class _Transport(Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    tcp: str | None = None
    nats_tcp: str | None = None
    http: str | None = None


class _Addressed(Struct, gc=False):
    namespace: str
    component: str
    endpoint: str
    instance_id: U64


class _Instance(_Addressed, omit_defaults=True):
    type: Literal["Endpoint"]
    transport: _Transport
    device_type: str | None = None
    request_plane_codec: str | None = None


class _Envelope(_Addressed, omit_defaults=True):
    type: Literal["Model"]
    card_json: Raw
    model_suffix: str | None = None


A = TypeVar("A", bound=_Addressed)
Own = TypeVar("Own", Lifecycle, Mark)

_instances = msgspec.json.Decoder(_Instance)
_envelopes = msgspec.json.Decoder(_Envelope)
_lifecycles = msgspec.json.Decoder(Lifecycle)
_marks = msgspec.json.Decoder(Mark)


def _read_addressed(decoder: "msgspec.json.Decoder[A]", name: str, value: bytes) -> A:
    record = decode(decoder, value)
    # Dynamo knows a put by its value and a delete by its key, so the two must agree.
    named = f"{record.namespace}.{record.component}.{record.endpoint}/{record.instance_id:x}"
    if named != name:
        raise InvalidInput(f"its value names {named[:300]}, which is not its key")
    return record


def read_instance(name: str, value: bytes) -> str:
    """The worker's URL."""
    transport = _read_addressed(_instances, name, value).transport
    tcp, subject, http = transport.tcp, transport.nats_tcp, transport.http
    if (tcp is None) + (subject is None) + (http is None) != 2:
        raise InvalidInput("its transport must have exactly one of tcp, nats_tcp and http")
    return http if http is not None else f"tcp://{tcp}" if subject is None else f"nats://{subject}"


def read_base_card(name: str, value: bytes) -> StoredCard:
    envelope = _read_addressed(_envelopes, name, value)
    card = read_card(bytes(envelope.card_json))
    if envelope.model_suffix is not None or card.adapter is not None:
        raise InvalidInput("it is a LoRA adapter's card, stored under the base card's key")
    return card


def read_adapter(name: str, suffix: str, value: bytes) -> str:
    """The adapter's name."""
    envelope = _read_addressed(_envelopes, name, value)
    card = read_card(bytes(envelope.card_json))
    if envelope.model_suffix != suffix:
        raise InvalidInput(f"its model_suffix must be {suffix!r}, as its key ends")
    return card.adapter or sys.intern(card.name)


def _read_own(decoder: "msgspec.json.Decoder[Own]", value: bytes) -> Own:
    record = decode(decoder, value)
    check_format(record.format)
    return record


def check_format(number: int) -> None:
    if number != FORMAT:
        raise InvalidInput(f"it has format {number}, and this rollbook reads {FORMAT}; upgrade rollbook")


def read_lifecycle(value: bytes) -> Lifecycle:
    return _read_own(_lifecycles, value)


def read_mark(value: bytes) -> Mark:
    return _read_own(_marks, value)


def own_record(record: Struct) -> bytes:
    return msgspec.json.encode(record, order="deterministic")


def rewritten(stored: bytes, record: Struct) -> bytes:
    """The record, with whatever fields of the stored one its type doesn't know. They may be a newer writer's."""
    return msgspec.json.encode(unknown_fields(stored, type(record)) | raw_fields.decode(own_record(record)))


def unknown_fields(stored: bytes, kind: type[Struct]) -> dict[str, Raw]:
    with suppress(InvalidInput):
        return {name: raw for name, raw in decode(raw_fields, stored).items() if name not in kind.__struct_fields__}
    return {}


def instance_record(name: str, url: str) -> bytes:
    *path, hex_id = split_name(name)
    transport = _Transport(tcp=url.removeprefix("tcp://")) if is_dynamo(url) else _Transport(http=url)
    return msgspec.json.encode(_Instance(path[0], path[1], path[2], int(hex_id, 16), "Endpoint", transport))


def card_record(name: str, json: bytes, suffix: str | None = None) -> bytes:
    *path, hex_id = split_name(name)
    return msgspec.json.encode(_Envelope(path[0], path[1], path[2], int(hex_id, 16), "Model", Raw(json), suffix))


def is_dynamo(url: str) -> bool:
    """Whether Dynamo's frontends can call the worker."""
    return url.startswith(("tcp://", "nats://"))
