"""Model cards and runtime configs, field for field as Dynamo 1.6.1 has them. Unknown fields are ignored.

Dynamo's vocabulary grows, so what it declares as an enum is plain text or a `Variant` here. `validation` lists the
values that writers may use.
"""

import re
from collections.abc import Mapping, Sequence, Set
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, ValidationError, convert, field
from msgspec.structs import force_setattr

from .._support.pydantic_field import PydanticField
from .frozen import NOTHING, FrozenDict, freeze, frozen

U32_MAX = 2**32 - 1

U16 = Annotated[int, Meta(ge=0, le=2**16 - 1)]
U32 = Annotated[int, Meta(ge=0, le=U32_MAX)]
U64 = Annotated[int, Meta(ge=0)]  # msgspec's bounds end at 2^63, so the top is checked by hand.
Role = Literal["prefill", "decode", "encode", "aggregated"]
Variant = Mapping[str, Any] | str
"""One value of an enum of Dynamo's: its data under its name, or only the name if it has none."""
_CONFIG_ENUMS = (
    *("tool_call_arguments_format", "structural_tag_mode", "structural_tag_scope", "structural_tag_schema"),
    *("tokenizer_backend", "kv_event_source_mode"),
)
PLAIN_ENUMS = "model_input", *_CONFIG_ENUMS
"""No value of these has data yet."""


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


class RuntimeConfig(Struct, PydanticField, frozen=True, kw_only=True):
    """What a running worker can take, and where it stands. Change one with `msgspec.structs.replace`."""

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
    tool_call_arguments_format: Variant = "json_string"
    exclude_tools_when_tool_choice_none: bool = True
    structural_tag: Mapping[str, Any] | None = None
    structural_tag_mode: Variant = "off"
    structural_tag_scope: Variant = "auto"
    structural_tag_schema: Variant = "auto"
    tokenizer_backend: Variant | None = None
    tokenizer_fallback_enabled: bool | None = None
    enable_local_indexer: bool = True
    enable_eagle: bool = False
    kv_event_publishing_enabled: bool | None = None
    kv_event_source_mode: Variant | None = None
    kv_state_endpoint: KvStateEndpoint | None = None
    kv_transfer_domain: str | None = None
    kv_transfer_enforcement: str | None = None
    kv_transfer_preferred_weight: float | None = None
    disaggregated_endpoint: DisaggregatedEndpoint | None = None

    def __post_init__(self) -> None:
        if type(self.taints) in (set, list, tuple):
            force_setattr(self, "taints", frozenset(self.taints))
        freeze(self, "topology_domains", "runtime_data", "structural_tag", *_CONFIG_ENUMS)


class ModelCard(Struct, PydanticField, frozen=True, kw_only=True):
    """What a worker serves. Only `name` is needed. Change one with `msgspec.structs.replace`."""

    name: str = field(name="display_name")
    runtime_config: RuntimeConfig = RuntimeConfig()
    aliases: Sequence[str] = ()
    worker_type: Role | None = "aggregated"
    needs: Sequence[Sequence[str]] = ()
    model_type: str = "Chat | Completions"
    model_input: Variant = "Text"
    slug: str = ""
    context_length: U32 | None = 0
    architectural_max_context_length: U32 | None = None
    kv_cache_block_size: U32 = 0
    migration_limit: U32 = 0
    source_path: str | None = None
    lora: Lora | None = None
    user_data: Any = None
    model_info: Variant | None = None
    tokenizer: Variant | None = None
    prompt_formatter: Variant | None = None
    chat_template_file: Variant | None = None
    gen_config: Variant | None = None
    prompt_context: Sequence[Variant] | None = None
    extra_files: Sequence[Asset] = ()
    media_decoder: Mapping[str, Any] | None = None
    media_fetcher: Mapping[str, Any] | None = None
    tensor_model_config: Mapping[str, Any] | None = None
    router_config: Mapping[str, Any] | None = None
    indexer_identity: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if type(self.aliases) is list:
            force_setattr(self, "aliases", tuple(self.aliases))
        if type(self.needs) is list:
            force_setattr(self, "needs", tuple(map(tuple, self.needs)))
        if self.extra_files == []:
            force_setattr(self, "extra_files", ())
        for name in FILE_FIELDS:
            if type(files := getattr(self, name)) is dict:
                force_setattr(self, name, FrozenDict({kind: _as_asset(file) for kind, file in files.items()}))
        freeze(self, *_JSON_FIELDS)


FILE_FIELDS = "model_info", "tokenizer", "gen_config"
"""Each holds an `Asset` by its kind. A kind that is newer than rollbook may hold any JSON."""
_JSON_FIELDS = (
    *("user_data", "prompt_formatter", "chat_template_file", "prompt_context", "extra_files", "media_decoder"),
    *("media_fetcher", "tensor_model_config", "router_config", "indexer_identity", "model_input"),
)


def _as_asset(file: object) -> object:
    try:
        return convert(file, Asset)
    except ValidationError:
        return frozen(file)


def slugify(name: str) -> str:
    return re.sub("[^a-z0-9_-]", "_", name.lower()).lstrip("_")
