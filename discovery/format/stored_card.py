"""A card as readers hold it, and as writers lay it out."""

import string
import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from .._support.cache import ParseCache
from ..errors import InvalidInput
from .cards import U32_MAX, ModelCard, Role, RuntimeConfig, slugify

T = TypeVar("T")

MAX_DATA_PARALLEL_SIZE = 4096
# Dynamo's JSON parser stops at 128 levels, envelope included.
MAX_NESTING = 120
# Caches that count entries keep many of these, and few that are larger.
_SMALL_CARD_BYTES = 8192


def _bare(record: type[Struct], required: Iterable[str] = (), **changed: tuple[object, object]) -> Any:
    """A struct with the record's fields and none of its hooks, so that checking a card runs no Python."""
    fields = {each.name: (each.type, each.default) for each in msgspec.structs.fields(record)} | changed
    fields |= {name: (fields[name][0], msgspec.NODEFAULT) for name in required}
    names = dict(zip(record.__struct_fields__, record.__struct_encode_fields__, strict=True))
    listed = [(name, kind, default) for name, (kind, default) in fields.items()]
    return msgspec.defstruct(record.__name__, listed, rename=names, kw_only=True, gc=False)


_checked: "msgspec.json.Decoder[Any]" = msgspec.json.Decoder(
    _bare(
        ModelCard,
        required=("slug", "kv_cache_block_size", "migration_limit", "model_type", "model_input"),
        runtime_config=(_bare(RuntimeConfig, taints=(frozenset[str], frozenset())), RuntimeConfig()),
        aliases=(tuple[str, ...], ()),
        worker_type=(Role | None, None),
    )
)
_whole = msgspec.json.Decoder(ModelCard)
_config_only: Any = msgspec.json.Decoder(
    msgspec.defstruct("Card", [("runtime_config", RuntimeConfig, RuntimeConfig())])
)
_SLUG_LETTERS = string.ascii_lowercase + string.digits + "_-"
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


def _check(json: bytes) -> StoredCard:
    card = decode(_checked, json)
    config = card.runtime_config
    _check_ranges(config)
    if card.slug.strip(_SLUG_LETTERS):
        raise InvalidInput(f"slug is {card.slug[:100]!r}; it may hold only a-z, 0-9, _ and -")
    # This counts the opening brackets, three times as fast as `count` does.
    if len(json) - len(json.replace(b"{", b"").replace(b"[", b"")) > MAX_NESTING:
        _check_nesting(decode(_anything, json))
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
_recent_small, _recent_large = lru_cache(maxsize=512)(_check), lru_cache(maxsize=8)(_check)


def read_card(json: bytes) -> StoredCard:
    """Check a whole card's JSON, and give it as readers hold it."""
    return _recent_small(json) if len(json) <= _SMALL_CARD_BYTES else _recent_large(json)


@lru_cache(maxsize=1024)
def _shared(value: Any) -> Any:
    """One object for many equal ones."""
    return value


def _check_ranges(config: RuntimeConfig) -> None:
    start, size = config.data_parallel_start_rank, config.data_parallel_size
    if not 1 <= size <= MAX_DATA_PARALLEL_SIZE:
        raise InvalidInput(f"data_parallel_size is {size}; it must be 1 to {MAX_DATA_PARALLEL_SIZE}")
    if start + size > U32_MAX:
        raise InvalidInput(f"data_parallel_start_rank {start} plus data_parallel_size {size} overflows 32 bits")
    if ((config.total_kv_blocks or 0) | (config.max_num_seqs or 0) | (config.max_num_batched_tokens or 0)) >> 64:
        raise InvalidInput("total_kv_blocks, max_num_seqs or max_num_batched_tokens overflows 64 bits")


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
