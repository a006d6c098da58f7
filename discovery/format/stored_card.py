"""A card as readers hold it, and as writers lay it out."""

import sys
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from ..errors import InvalidInput
from .cards import U32, CardFields, ModelCard, ModelInput, Role, slugify

T = TypeVar("T")

# Dynamo's JSON parser stops at 128 levels, envelope included.
MAX_NESTING = 120


class _Complete(CardFields, frozen=True, kw_only=True):
    """A card with every field that Dynamo requires of a stored one."""

    slug: str
    kv_cache_block_size: U32
    migration_limit: U32
    model_type: str
    model_input: ModelInput
    worker_type: Role | None = None


class _Parsed(ModelCard, frozen=True, kw_only=True):
    worker_type: Role | None = None  # A stored card without one is from before roles existed.


_parsed = msgspec.json.Decoder(_Parsed)
_complete = msgspec.json.Decoder(_Complete)
_anything = msgspec.json.Decoder()
_fields = msgspec.json.Decoder(dict[str, Raw])


def decode(decoder: "msgspec.json.Decoder[T]", data: bytes) -> T:
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidInput(str(error)[:300]) from None
    except RecursionError:
        raise InvalidInput(f"the JSON is nested more than {MAX_NESTING} deep") from None


class StoredCard(Struct, frozen=True, eq=False, gc=False):
    """A valid card's JSON, with the few fields that routing reads all the time.

    The JSON takes less than half the memory of its parsed form, and costs the garbage collector nothing.
    """

    json: bytes
    name: str
    aliases: Sequence[str]
    role: Role | None
    taints: frozenset[str]
    adapter: str | None

    @property
    def parsed(self) -> ModelCard:
        return parse_card(self.json)

    def __eq__(self, other: object) -> bool:
        """Equal in meaning, however the JSON is spelled."""
        return isinstance(other, StoredCard) and (
            self.json == other.json
            or (self.taints == other.taints and card_json(self.parsed) == card_json(other.parsed))
        )

    def __hash__(self) -> int:
        return hash((self.name, self.taints))

    def __repr__(self) -> str:
        return f"<card of {self.name!r}>"


@lru_cache(maxsize=512)  # Replicas and their adapters mostly have equal cards.
def read_card(json: bytes) -> StoredCard:
    """Check the whole card as Dynamo's readers do."""
    card = decode(_complete, json)
    card.check()
    if json.count(b"{") + json.count(b"[") > MAX_NESTING:
        _check_nesting(decode(_anything, json))
    return StoredCard(
        json,
        sys.intern(card.name),
        shared(tuple(card.aliases)) if card.aliases else (),
        card.worker_type,
        shared(frozenset(card.runtime_config.taints)),
        sys.intern(card.lora.name) if card.lora else None,
    )


@lru_cache(maxsize=4096)
def parse_card(json: bytes) -> ModelCard:
    return ModelCard(**msgspec.structs.asdict(_parsed.decode(json)))


@lru_cache(maxsize=1024)
def shared(value: Any) -> Any:
    """One object for many equal ones."""
    return value


def _check_nesting(document: object) -> None:
    level = [document]
    for _ in range(MAX_NESTING):
        level = [
            child
            for node in level
            for child in (node.values() if isinstance(node, dict) else node)  # type: ignore[attr-defined]
            if isinstance(child, dict | list)
        ]
    if level:
        raise InvalidInput(f"the JSON is nested more than {MAX_NESTING} deep")


def card_json(card: ModelCard) -> bytes:
    """The card as it is stored, less the fields that are unset."""
    try:
        fields = msgspec.to_builtins(card, order="deterministic", enc_hook=_plain)
        fields["slug"] = card.slug or slugify(card.name)
        fields["runtime_config"] = _set_only(fields["runtime_config"])
        return msgspec.json.encode(_set_only(fields))
    except (TypeError, AttributeError, UnicodeError, RecursionError) as error:
        raise InvalidInput(f"the card can't be written as JSON: {error}") from None


def _plain(mapping: Any) -> dict[str, Any]:
    return dict(mapping.items())


def _set_only(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def with_taints(record: bytes, taints: Iterable[str]) -> bytes:
    """A card record with other taints. All else stays as spelled, or Dynamo's watchers refuse the change."""
    envelope = decode(_fields, record)
    card = decode(_fields, bytes(envelope.get("card_json", b"")))
    config = decode(_fields, bytes(card.get("runtime_config", b"{}")))
    config["taints"] = Raw(msgspec.json.encode(sorted(taints)))
    card["runtime_config"] = Raw(msgspec.json.encode(config))
    envelope["card_json"] = Raw(msgspec.json.encode(card))
    return msgspec.json.encode(envelope)
