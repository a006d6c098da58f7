"""Model cards and runtime configs, field for field as Dynamo 1.6.1 has them. Unknown fields are ignored."""

import re
from collections.abc import Mapping, Sequence, Set
from functools import lru_cache
from typing import Annotated, Any, Literal, NoReturn, TypeVar

from msgspec import Meta, Struct, field
from msgspec.structs import force_setattr

from ..errors import InvalidInput

MAX_DATA_PARALLEL_SIZE = 4096
_U32_MAX = 2**32 - 1
_MODEL_TYPES = "Chat Completions Embedding TensorBased Prefill Images Audios Videos Realtime Classify Pooling Rerank"

U16 = Annotated[int, Meta(ge=0, le=2**16 - 1)]
U32 = Annotated[int, Meta(ge=0, le=_U32_MAX)]
U64 = Annotated[int, Meta(ge=0)]  # msgspec's bounds end at 2^63, so the top is checked by hand.
Role = Literal["prefill", "decode", "encode", "aggregated"]
ModelInput = Literal["Text", "Tokens", "Tensor"]

V = TypeVar("V")


class FrozenDict(dict[str, V]):
    """A read-only dict, for records that many readers share."""

    __slots__ = ()

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("this mapping is read-only")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


NOTHING: Mapping[str, Any] = FrozenDict()


def freeze(record: Struct, *mappings: str) -> None:
    for name in mappings:
        value = getattr(record, name)
        if type(value) is dict:
            force_setattr(record, name, FrozenDict(value) if value else NOTHING)


class Asset(Struct, frozen=True, gc=False):
    """A file of the model, such as its tokenizer: a local path, or a URL on the worker."""

    path: str
    checksum: str
    size: U64 | None = None


class Lora(Struct, frozen=True, gc=False):
    name: str
    max_gpu_lora_count: U32 | None = None


class KvStateEndpoint(Struct, frozen=True, gc=False):
    namespace: str
    component: str
    name: str


class DisaggregatedEndpoint(Struct, frozen=True, gc=False):
    bootstrap_host: str | None = None
    bootstrap_port: U16 | None = None


class ConfigFields(Struct, frozen=True, kw_only=True):
    """A runtime config's fields and rules. Readers check cards with this alone, which runs no Python to decode."""

    total_kv_blocks: U64 | None = None
    max_num_seqs: U64 | None = None
    max_num_batched_tokens: U64 | None = None
    context_length: U32 | None = None
    max_gpu_lora_count: U32 | None = None
    data_parallel_start_rank: U32 = 0
    data_parallel_size: U32 = 1
    taints: Set[str] = frozenset()
    topology_domains: Mapping[str, str] = NOTHING
    runtime_data: Mapping[str, Any] = NOTHING
    stable_routing_id: str | None = None
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    tool_call_arguments_format: Literal["json_string", "json_object"] = "json_string"
    exclude_tools_when_tool_choice_none: bool = True
    structural_tag: Mapping[str, Any] | None = None
    structural_tag_mode: Literal["off", "on"] = "off"
    structural_tag_scope: Literal["auto", "always"] = "auto"
    structural_tag_schema: Literal["auto", "strict"] = "auto"
    tokenizer_backend: Literal["default", "fastokens", "basetenkenizer"] | None = None
    tokenizer_fallback_enabled: bool | None = None
    enable_local_indexer: bool = True
    enable_eagle: bool = False
    kv_event_publishing_enabled: bool | None = None
    kv_event_source_mode: str | None = None
    kv_state_endpoint: KvStateEndpoint | None = None
    kv_transfer_domain: str | None = None
    kv_transfer_enforcement: Literal["required", "preferred"] | None = None
    kv_transfer_preferred_weight: float | None = None
    disaggregated_endpoint: DisaggregatedEndpoint | None = None

    def check(self) -> None:
        """The rules beyond types that Dynamo's readers apply."""
        start, size = self.data_parallel_start_rank, self.data_parallel_size
        if not 1 <= size <= MAX_DATA_PARALLEL_SIZE:
            raise InvalidInput(f"data_parallel_size is {size}; it must be 1 to {MAX_DATA_PARALLEL_SIZE}")
        if start + size > _U32_MAX:
            raise InvalidInput(f"data_parallel_start_rank {start} plus data_parallel_size {size} overflows 32 bits")
        if ((self.total_kv_blocks or 0) | (self.max_num_seqs or 0) | (self.max_num_batched_tokens or 0)) >> 64:
            raise InvalidInput("total_kv_blocks, max_num_seqs or max_num_batched_tokens overflows 64 bits")


class RuntimeConfig(ConfigFields, frozen=True, kw_only=True):
    """What a running worker can take, and where it stands. Change one with `msgspec.structs.replace`."""

    def __post_init__(self) -> None:
        if type(self.taints) in (set, list, tuple):
            force_setattr(self, "taints", frozenset(self.taints))
        if self.topology_domains is not NOTHING or self.runtime_data is not NOTHING:
            freeze(self, "topology_domains", "runtime_data")


class CardFields(Struct, frozen=True, kw_only=True):
    """A model card's fields and rules."""

    name: str = field(name="display_name")
    runtime_config: ConfigFields = ConfigFields()
    aliases: Sequence[str] = ()
    worker_type: Role | None = "aggregated"
    needs: Sequence[Sequence[Role]] = ()
    model_type: str = "Chat | Completions"
    model_input: ModelInput = "Text"
    slug: str = ""
    context_length: U32 | None = 0
    architectural_max_context_length: U32 | None = None
    kv_cache_block_size: U32 = 0
    migration_limit: U32 = 0
    source_path: str | None = None
    lora: Lora | None = None
    user_data: Any = None
    model_info: Mapping[Literal["hf_config_json"], Asset] | None = None
    tokenizer: Mapping[Literal["hf_tokenizer_json", "tik_token_model"], Asset] | None = None
    prompt_formatter: Mapping[str, Any] | None = None
    chat_template_file: Mapping[str, Any] | None = None
    gen_config: Mapping[Literal["hf_generation_config_json"], Asset] | None = None
    prompt_context: Sequence[Literal["oai_chat", "llama3_date_time"]] | None = None
    extra_files: Sequence[Asset] = ()
    media_decoder: Mapping[str, Any] | None = None
    media_fetcher: Mapping[str, Any] | None = None
    tensor_model_config: Mapping[str, Any] | None = None
    router_config: Mapping[str, Any] | None = None
    indexer_identity: Mapping[str, Any] | None = None

    def check(self) -> None:
        """The rules beyond types that Dynamo's readers apply."""
        self.runtime_config.check()
        _check_spelling(self.slug, self.model_type)


class ModelCard(CardFields, frozen=True, kw_only=True):
    """What a worker serves. Only `name` is needed. Change one with `msgspec.structs.replace`."""

    runtime_config: RuntimeConfig = RuntimeConfig()

    def __post_init__(self) -> None:
        if type(self.aliases) is list:
            force_setattr(self, "aliases", tuple(self.aliases))
        if type(self.needs) is list:
            force_setattr(self, "needs", tuple(map(tuple, self.needs)))


@lru_cache(maxsize=256)
def _check_spelling(slug: str, model_type: str) -> None:
    if not re.fullmatch("[a-z0-9_-]*", slug):
        raise InvalidInput(f"slug is {slug!r}; it may hold only a-z, 0-9, _ and -")
    for flag in model_type.split("|") if model_type.strip() else ():
        if flag.strip() not in _MODEL_TYPES.split() and not re.fullmatch("0x[0-9a-fA-F]+", flag.strip()):
            raise InvalidInput(f"model_type has {flag.strip()!r}; it must be some of: {_MODEL_TYPES}")


def slugify(name: str) -> str:
    return re.sub("[^a-z0-9_-]", "_", name.lower()).lstrip("_")
