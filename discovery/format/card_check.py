"""Whether a card's JSON is valid. Every reader asks this of every card, so it builds no `ModelCard`."""

import string
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from .._support.decoding import UNREADABLE, decode
from ..errors import InvalidInput
from .cards import U32_MAX, ModelCard, Role, RuntimeConfig

MAX_DATA_PARALLEL_SIZE = 4096
# Dynamo's JSON parser stops at 128 levels, envelope included.
MAX_NESTING = 120
_SLUG_LETTERS = string.ascii_lowercase + string.digits + "_-"


def _bare(record: type[Struct], required: Iterable[str] = (), **changed: tuple[object, object]) -> Any:
    """A struct with the record's fields and none of its hooks, so that checking a card runs no Python."""
    fields = {each.name: (each.type, each.default) for each in msgspec.structs.fields(record)} | changed
    fields |= {name: (fields[name][0], msgspec.NODEFAULT) for name in required}
    names = dict(zip(record.__struct_fields__, record.__struct_encode_fields__, strict=True))
    listed = [(name, kind, default) for name, (kind, default) in fields.items()]
    return msgspec.defstruct(record.__name__, listed, rename=names, kw_only=True, gc=False)


_BareConfig = _bare(RuntimeConfig, taints=(frozenset[str], frozenset()))
_BareCard = _bare(
    ModelCard,
    required=("slug", "kv_cache_block_size", "migration_limit", "model_type", "model_input"),
    runtime_config=(_BareConfig, RuntimeConfig()),
    aliases=(tuple[str, ...], ()),
    worker_type=(Role | None, None),
)


class _RawConfig(Struct, gc=False):
    runtime_config: Raw = Raw()


_cards = msgspec.json.Decoder(_BareCard)
_configs = msgspec.json.Decoder(_BareConfig)
_raw_configs = msgspec.json.Decoder(_RawConfig)
_anything = msgspec.json.Decoder()


class _Frame(NamedTuple):
    """What stands around a card's runtime config."""

    before: bytes
    after: bytes
    brackets: int


class _Precedent:
    """A valid card. Replicas' cards mostly differ from it only in the runtime config, and then only that is read."""

    def __init__(self, json: bytes, card: Any) -> None:
        self.card = card
        self._json = json
        self._frame: _Frame | None = None

    def config_in(self, json: bytes) -> Any:
        """None unless the JSON is this card around a well-formed runtime config."""
        frame = self._frame
        # Finding the frame takes a pass over the card, so that waits for one that begins alike.
        if frame is None and json.startswith(self._json.partition(b'"runtime_config"')[0]):
            frame = self._frame = _frame_of(self._json)
        if frame is None:
            return None
        before, after, brackets = frame
        config = json.removeprefix(before).removesuffix(after)
        if len(before) + len(config) + len(after) != len(json) or brackets + _brackets(config) > MAX_NESTING:
            return None
        try:
            return _configs.decode(config)
        except UNREADABLE:
            return None  # The whole check names the cause, if there is one.


def _frame_of(json: bytes) -> _Frame | None:
    """None if the card has no runtime config, or the same bytes stand twice."""
    config = bytes(_raw_configs.decode(json).runtime_config)
    if (start := json.find(config)) != json.rfind(config):
        return None
    return _Frame(json[:start], json[start + len(config) :], _brackets(json) - _brackets(config))


_precedent: _Precedent | None = None


def check_card(json: bytes) -> tuple[Any, Any]:
    """The fields of the card, and those of its runtime config. Don't read the second through the first."""
    global _precedent
    last = _precedent  # Another thread may replace it.
    if not (last and (config := last.config_in(json))):
        last = _precedent = _Precedent(json, _check_whole(json))
        config = last.card.runtime_config
    _check_ranges(config)
    return last.card, config


def _check_whole(json: bytes) -> Any:
    card = decode(_cards, json)
    if card.slug.strip(_SLUG_LETTERS):
        raise InvalidInput(f"slug is {card.slug[:100]!r}; it may hold only a-z, 0-9, _ and -")
    if _brackets(json) > MAX_NESTING:
        _check_nesting(decode(_anything, json))
    return card


def _brackets(json: bytes) -> int:
    """The opening ones, three times as fast as `count` gives them."""
    return len(json) - len(json.replace(b"{", b"").replace(b"[", b""))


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
