"""A card as readers hold it, and as writers lay it out."""

import re
import sys
from collections.abc import Iterable, Sequence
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
# What is larger is not worth keeping alive for the sake of sharing it.
_LARGEST_SHARED = 8192


def _bare(record: type[Struct], required: Iterable[str] = (), **changed: tuple[object, object]) -> Any:
    """A struct with the record's fields and none of its hooks, so that checking a card runs no Python."""
    fields = {each.name: (each.type, each.default) for each in msgspec.structs.fields(record)} | changed
    fields |= {name: (fields[name][0], msgspec.NODEFAULT) for name in required}
    names = dict(zip(record.__struct_fields__, record.__struct_encode_fields__, strict=True))
    listed = [(name, kind, default) for name, (kind, default) in fields.items()]
    return msgspec.defstruct(record.__name__, listed, rename=names, kw_only=True, gc=False)


_checked: "msgspec.json.Decoder[ModelCard]" = msgspec.json.Decoder(
    _bare(
        ModelCard,
        required=("slug", "kv_cache_block_size", "migration_limit", "model_type", "model_input"),
        runtime_config=(_bare(RuntimeConfig), RuntimeConfig()),
        worker_type=(Role | None, None),
    )
)
_whole = msgspec.json.Decoder(ModelCard)
_config_only: Any = msgspec.json.Decoder(
    msgspec.defstruct("Card", [("runtime_config", RuntimeConfig, RuntimeConfig())])
)
_SLUG = re.compile("[a-z0-9_-]*")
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
    context_length: int
    """The runtime config's, else the card's own; 0 if neither has one."""
    sequences: int
    kv_blocks: int
    """Both over all its data-parallel ranks; 0 if it doesn't say."""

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
    if not _SLUG.fullmatch(card.slug):
        raise InvalidInput(f"slug is {card.slug[:100]!r}; it may hold only a-z, 0-9, _ and -")
    if json.count(b"{") + json.count(b"[") > MAX_NESTING:
        _check_nesting(decode(_anything, json))
    aliases, taints = tuple(card.aliases), frozenset(config.taints)
    if len(json) <= _LARGEST_SHARED:
        aliases, taints = aliases and _shared(aliases), _shared(taints)
    return StoredCard(
        json,
        sys.intern(card.name),
        aliases,
        card.worker_type,
        taints,
        sys.intern(card.lora.name) if card.lora else None,
        *_sizes(
            config.context_length or card.context_length,
            config.max_num_seqs,
            config.total_kv_blocks,
            config.data_parallel_size,
        ),
    )


_parsed = ParseCache(_whole.decode, 8 << 20)
_configs: ParseCache[RuntimeConfig] = ParseCache(lambda json: _config_only.decode(json).runtime_config, 16 << 20)
# Replicas and their adapters mostly have equal cards, which then are checked once and share their memory.
read_card = ParseCache(_check, 2 << 20).__getitem__
"""Checks a whole card's JSON, and gives it as readers hold it."""


@lru_cache(maxsize=1024)
def _shared(value: Any) -> Any:
    """One object for many equal ones."""
    return value


@lru_cache(maxsize=1024)
def _sizes(context_length: int | None, sequences: int | None, blocks: int | None, ranks: int) -> tuple[int, int, int]:
    """A card states the figures of one rank. Equal ones share their objects."""
    return context_length or 0, (sequences or 0) * ranks, (blocks or 0) * ranks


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
