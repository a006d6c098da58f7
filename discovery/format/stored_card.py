"""A card as readers hold it, and as writers lay it out."""

import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Raw, Struct

from .._support.cache import ParseCache
from .._support.decoding import decode, raw_fields
from ..errors import InvalidInput
from .card_check import check_card
from .cards import ModelCard, Role, RuntimeConfig, slugify

# Caches that count entries keep many of these, and few that are larger.
_SMALL_CARD_BYTES = 8192

_whole = msgspec.json.Decoder(ModelCard)
_config_only: Any = msgspec.json.Decoder(
    msgspec.defstruct("Card", [("runtime_config", RuntimeConfig, RuntimeConfig())])
)


class StoredCard(Struct, frozen=True, eq=False, gc=False):
    """A valid card's JSON, with the few fields that routing reads all the time.

    The JSON takes less than half the memory of its parsed form, and costs the garbage collector nothing.
    """

    json: bytes
    name: str
    aliases: tuple[str, ...]
    role: Role | None
    taints: frozenset[str]
    adapter: str | None
    sizes: tuple[int, int, int]
    """Its context length, and its sequences and KV blocks over all ranks; 0 where it doesn't say."""

    @property
    def parsed(self) -> ModelCard:
        card = _parsed[self.json]
        # A stored card without a role is from before roles existed.
        return card if self.role else msgspec.structs.replace(card, worker_type=None)

    @property
    def runtime_config(self) -> RuntimeConfig:
        return _configs[self.json]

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


def _read(json: bytes) -> StoredCard:
    card, config = check_card(json)
    # A card states the figures of one rank.
    sequences, blocks, ranks = config.max_num_seqs or 0, config.total_kv_blocks or 0, config.data_parallel_size
    aliases, taints = card.aliases, config.taints
    if len(json) <= _SMALL_CARD_BYTES:
        aliases, taints = aliases and _shared(aliases), _shared(taints)
    return StoredCard(
        json,
        sys.intern(card.name),
        aliases,
        card.worker_type,
        taints,
        sys.intern(card.lora.name) if card.lora else None,
        _shared((config.context_length or card.context_length or 0, sequences * ranks, blocks * ranks)),
    )


_parsed = ParseCache(_whole.decode, 8 << 20)
_configs: ParseCache[RuntimeConfig] = ParseCache(lambda json: _config_only.decode(json).runtime_config, 16 << 20)
# Replicas and their adapters mostly have equal cards, which then are checked once and share their memory.
_recent_small, _recent_large = lru_cache(maxsize=512)(_read), lru_cache(maxsize=8)(_read)


def read_card(json: bytes) -> StoredCard:
    """Check a whole card's JSON, and give it as readers hold it."""
    return _recent_small(json) if len(json) <= _SMALL_CARD_BYTES else _recent_large(json)


@lru_cache(maxsize=1024)
def _shared(value: Any) -> Any:
    """One object for many equal ones."""
    return value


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
    envelope = decode(raw_fields, record)
    card = decode(raw_fields, bytes(envelope.get("card_json", b"")))
    config = decode(raw_fields, bytes(card.get("runtime_config", b"{}")))
    config["taints"] = Raw(msgspec.json.encode(sorted(taints)))
    card["runtime_config"] = Raw(msgspec.json.encode(config))
    envelope["card_json"] = Raw(msgspec.json.encode(card))
    return msgspec.json.encode(envelope)
