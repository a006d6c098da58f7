from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Status(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STATUS_UNSPECIFIED: _ClassVar[Status]
    LIVE: _ClassVar[Status]
    STALE: _ClassVar[Status]
STATUS_UNSPECIFIED: Status
LIVE: Status
STALE: Status

class Selector(_message.Message):
    __slots__ = ("model", "role", "labels", "topology", "taints", "avoid", "weight_version")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class TopologyEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    TOPOLOGY_FIELD_NUMBER: _ClassVar[int]
    TAINTS_FIELD_NUMBER: _ClassVar[int]
    AVOID_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    model: str
    role: str
    labels: _containers.ScalarMap[str, str]
    topology: _containers.ScalarMap[str, str]
    taints: _containers.RepeatedScalarFieldContainer[str]
    avoid: _containers.RepeatedScalarFieldContainer[str]
    weight_version: str
    def __init__(self, model: _Optional[str] = ..., role: _Optional[str] = ..., labels: _Optional[_Mapping[str, str]] = ..., topology: _Optional[_Mapping[str, str]] = ..., taints: _Optional[_Iterable[str]] = ..., avoid: _Optional[_Iterable[str]] = ..., weight_version: _Optional[str] = ...) -> None: ...

class FleetRequest(_message.Message):
    __slots__ = ("scope", "selector")
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    SELECTOR_FIELD_NUMBER: _ClassVar[int]
    scope: str
    selector: Selector
    def __init__(self, scope: _Optional[str] = ..., selector: _Optional[_Union[Selector, _Mapping]] = ...) -> None: ...

class WatchRequest(_message.Message):
    __slots__ = ("scope", "selector", "heartbeats", "min_revision")
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    SELECTOR_FIELD_NUMBER: _ClassVar[int]
    HEARTBEATS_FIELD_NUMBER: _ClassVar[int]
    MIN_REVISION_FIELD_NUMBER: _ClassVar[int]
    scope: str
    selector: Selector
    heartbeats: bool
    min_revision: int
    def __init__(self, scope: _Optional[str] = ..., selector: _Optional[_Union[Selector, _Mapping]] = ..., heartbeats: bool = ..., min_revision: _Optional[int] = ...) -> None: ...

class Update(_message.Message):
    __slots__ = ("revision", "status", "snapshot", "more", "workers", "excluded", "groups", "removed", "error", "confirmed_seconds_ago", "applied_revision", "sent_at", "lost", "manifests", "roll_call")
    REVISION_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    EXCLUDED_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    CONFIRMED_SECONDS_AGO_FIELD_NUMBER: _ClassVar[int]
    APPLIED_REVISION_FIELD_NUMBER: _ClassVar[int]
    SENT_AT_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    MANIFESTS_FIELD_NUMBER: _ClassVar[int]
    ROLL_CALL_FIELD_NUMBER: _ClassVar[int]
    revision: int
    status: Status
    snapshot: bool
    more: bool
    workers: _containers.RepeatedCompositeFieldContainer[Worker]
    excluded: _containers.RepeatedCompositeFieldContainer[Exclusion]
    groups: _containers.RepeatedCompositeFieldContainer[Group]
    removed: _containers.RepeatedScalarFieldContainer[str]
    error: str
    confirmed_seconds_ago: float
    applied_revision: int
    sent_at: float
    lost: _containers.RepeatedScalarFieldContainer[str]
    manifests: _containers.RepeatedCompositeFieldContainer[Manifest]
    roll_call: int
    def __init__(self, revision: _Optional[int] = ..., status: _Optional[_Union[Status, str]] = ..., snapshot: bool = ..., more: bool = ..., workers: _Optional[_Iterable[_Union[Worker, _Mapping]]] = ..., excluded: _Optional[_Iterable[_Union[Exclusion, _Mapping]]] = ..., groups: _Optional[_Iterable[_Union[Group, _Mapping]]] = ..., removed: _Optional[_Iterable[str]] = ..., error: _Optional[str] = ..., confirmed_seconds_ago: _Optional[float] = ..., applied_revision: _Optional[int] = ..., sent_at: _Optional[float] = ..., lost: _Optional[_Iterable[str]] = ..., manifests: _Optional[_Iterable[_Union[Manifest, _Mapping]]] = ..., roll_call: _Optional[int] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("id", "name", "host", "scope", "applied", "using", "closed", "is_pool")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    APPLIED_FIELD_NUMBER: _ClassVar[int]
    USING_FIELD_NUMBER: _ClassVar[int]
    CLOSED_FIELD_NUMBER: _ClassVar[int]
    IS_POOL_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    host: str
    scope: str
    applied: int
    using: _containers.RepeatedScalarFieldContainer[str]
    closed: bool
    is_pool: bool
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., host: _Optional[str] = ..., scope: _Optional[str] = ..., applied: _Optional[int] = ..., using: _Optional[_Iterable[str]] = ..., closed: bool = ..., is_pool: bool = ...) -> None: ...

class Announced(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Worker(_message.Message):
    __slots__ = ("name", "id", "endpoint", "url", "model", "aliases", "role", "taints", "adapters", "runtime_config", "card_json", "lifecycle", "mark", "unconfirmed", "weight")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    ENDPOINT_FIELD_NUMBER: _ClassVar[int]
    URL_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    TAINTS_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    RUNTIME_CONFIG_FIELD_NUMBER: _ClassVar[int]
    CARD_JSON_FIELD_NUMBER: _ClassVar[int]
    LIFECYCLE_FIELD_NUMBER: _ClassVar[int]
    MARK_FIELD_NUMBER: _ClassVar[int]
    UNCONFIRMED_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    name: str
    id: str
    endpoint: str
    url: str
    model: str
    aliases: _containers.RepeatedScalarFieldContainer[str]
    role: str
    taints: _containers.RepeatedScalarFieldContainer[str]
    adapters: _containers.RepeatedScalarFieldContainer[str]
    runtime_config: RuntimeConfig
    card_json: str
    lifecycle: Lifecycle
    mark: Mark
    unconfirmed: bool
    weight: float
    def __init__(self, name: _Optional[str] = ..., id: _Optional[str] = ..., endpoint: _Optional[str] = ..., url: _Optional[str] = ..., model: _Optional[str] = ..., aliases: _Optional[_Iterable[str]] = ..., role: _Optional[str] = ..., taints: _Optional[_Iterable[str]] = ..., adapters: _Optional[_Iterable[str]] = ..., runtime_config: _Optional[_Union[RuntimeConfig, _Mapping]] = ..., card_json: _Optional[str] = ..., lifecycle: _Optional[_Union[Lifecycle, _Mapping]] = ..., mark: _Optional[_Union[Mark, _Mapping]] = ..., unconfirmed: bool = ..., weight: _Optional[float] = ...) -> None: ...

class RuntimeConfig(_message.Message):
    __slots__ = ("total_kv_blocks", "max_num_seqs", "max_num_batched_tokens", "context_length", "data_parallel_start_rank", "data_parallel_size", "topology_domains", "bootstrap_host", "bootstrap_port")
    class TopologyDomainsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    TOTAL_KV_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_SEQS_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_BATCHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    DATA_PARALLEL_START_RANK_FIELD_NUMBER: _ClassVar[int]
    DATA_PARALLEL_SIZE_FIELD_NUMBER: _ClassVar[int]
    TOPOLOGY_DOMAINS_FIELD_NUMBER: _ClassVar[int]
    BOOTSTRAP_HOST_FIELD_NUMBER: _ClassVar[int]
    BOOTSTRAP_PORT_FIELD_NUMBER: _ClassVar[int]
    total_kv_blocks: int
    max_num_seqs: int
    max_num_batched_tokens: int
    context_length: int
    data_parallel_start_rank: int
    data_parallel_size: int
    topology_domains: _containers.ScalarMap[str, str]
    bootstrap_host: str
    bootstrap_port: int
    def __init__(self, total_kv_blocks: _Optional[int] = ..., max_num_seqs: _Optional[int] = ..., max_num_batched_tokens: _Optional[int] = ..., context_length: _Optional[int] = ..., data_parallel_start_rank: _Optional[int] = ..., data_parallel_size: _Optional[int] = ..., topology_domains: _Optional[_Mapping[str, str]] = ..., bootstrap_host: _Optional[str] = ..., bootstrap_port: _Optional[int] = ...) -> None: ...

class Lifecycle(_message.Message):
    __slots__ = ("state", "reason", "since", "url", "incarnation", "claimed", "taints", "labels", "group", "counts_requests", "in_flight", "counted_for", "restartable", "weight", "topology", "finishing", "caveats", "last_words")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class TopologyEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    STATE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    URL_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    CLAIMED_FIELD_NUMBER: _ClassVar[int]
    TAINTS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    COUNTS_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    IN_FLIGHT_FIELD_NUMBER: _ClassVar[int]
    COUNTED_FOR_FIELD_NUMBER: _ClassVar[int]
    RESTARTABLE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    TOPOLOGY_FIELD_NUMBER: _ClassVar[int]
    FINISHING_FIELD_NUMBER: _ClassVar[int]
    CAVEATS_FIELD_NUMBER: _ClassVar[int]
    LAST_WORDS_FIELD_NUMBER: _ClassVar[int]
    state: str
    reason: str
    since: float
    url: str
    incarnation: str
    claimed: int
    taints: _containers.RepeatedScalarFieldContainer[str]
    labels: _containers.ScalarMap[str, str]
    group: Membership
    counts_requests: bool
    in_flight: int
    counted_for: float
    restartable: bool
    weight: float
    topology: _containers.ScalarMap[str, str]
    finishing: bool
    caveats: _containers.RepeatedScalarFieldContainer[str]
    last_words: LastWords
    def __init__(self, state: _Optional[str] = ..., reason: _Optional[str] = ..., since: _Optional[float] = ..., url: _Optional[str] = ..., incarnation: _Optional[str] = ..., claimed: _Optional[int] = ..., taints: _Optional[_Iterable[str]] = ..., labels: _Optional[_Mapping[str, str]] = ..., group: _Optional[_Union[Membership, _Mapping]] = ..., counts_requests: bool = ..., in_flight: _Optional[int] = ..., counted_for: _Optional[float] = ..., restartable: bool = ..., weight: _Optional[float] = ..., topology: _Optional[_Mapping[str, str]] = ..., finishing: bool = ..., caveats: _Optional[_Iterable[str]] = ..., last_words: _Optional[_Union[LastWords, _Mapping]] = ...) -> None: ...

class LastWords(_message.Message):
    __slots__ = ("exit_status", "time", "crashes", "model", "role", "url", "group")
    EXIT_STATUS_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    CRASHES_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    URL_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    exit_status: int
    time: float
    crashes: int
    model: str
    role: str
    url: str
    group: str
    def __init__(self, exit_status: _Optional[int] = ..., time: _Optional[float] = ..., crashes: _Optional[int] = ..., model: _Optional[str] = ..., role: _Optional[str] = ..., url: _Optional[str] = ..., group: _Optional[str] = ...) -> None: ...

class Membership(_message.Message):
    __slots__ = ("name", "rank", "size", "parallel", "launch", "headless", "contact")
    class ContactEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    PARALLEL_FIELD_NUMBER: _ClassVar[int]
    LAUNCH_FIELD_NUMBER: _ClassVar[int]
    HEADLESS_FIELD_NUMBER: _ClassVar[int]
    CONTACT_FIELD_NUMBER: _ClassVar[int]
    name: str
    rank: int
    size: int
    parallel: Parallel
    launch: int
    headless: bool
    contact: _containers.ScalarMap[str, str]
    def __init__(self, name: _Optional[str] = ..., rank: _Optional[int] = ..., size: _Optional[int] = ..., parallel: _Optional[_Union[Parallel, _Mapping]] = ..., launch: _Optional[int] = ..., headless: bool = ..., contact: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Parallel(_message.Message):
    __slots__ = ("dp", "tp", "pp", "pcp", "ep", "devices_per_node")
    DP_FIELD_NUMBER: _ClassVar[int]
    TP_FIELD_NUMBER: _ClassVar[int]
    PP_FIELD_NUMBER: _ClassVar[int]
    PCP_FIELD_NUMBER: _ClassVar[int]
    EP_FIELD_NUMBER: _ClassVar[int]
    DEVICES_PER_NODE_FIELD_NUMBER: _ClassVar[int]
    dp: int
    tp: int
    pp: int
    pcp: int
    ep: int
    devices_per_node: int
    def __init__(self, dp: _Optional[int] = ..., tp: _Optional[int] = ..., pp: _Optional[int] = ..., pcp: _Optional[int] = ..., ep: _Optional[int] = ..., devices_per_node: _Optional[int] = ...) -> None: ...

class Mark(_message.Message):
    __slots__ = ("cordoned", "reason", "since", "taints", "own_taints", "holds", "weight", "edited_by", "instance", "drain_since", "recount", "restart", "rollout", "lease", "gone_since", "absorbed")
    class HoldsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Hold
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Hold, _Mapping]] = ...) -> None: ...
    CORDONED_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    TAINTS_FIELD_NUMBER: _ClassVar[int]
    OWN_TAINTS_FIELD_NUMBER: _ClassVar[int]
    HOLDS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    EDITED_BY_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    DRAIN_SINCE_FIELD_NUMBER: _ClassVar[int]
    RECOUNT_FIELD_NUMBER: _ClassVar[int]
    RESTART_FIELD_NUMBER: _ClassVar[int]
    ROLLOUT_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    GONE_SINCE_FIELD_NUMBER: _ClassVar[int]
    ABSORBED_FIELD_NUMBER: _ClassVar[int]
    cordoned: bool
    reason: str
    since: float
    taints: _containers.RepeatedScalarFieldContainer[str]
    own_taints: _containers.RepeatedScalarFieldContainer[str]
    holds: _containers.MessageMap[str, Hold]
    weight: float
    edited_by: str
    instance: str
    drain_since: float
    recount: float
    restart: str
    rollout: str
    lease: str
    gone_since: float
    absorbed: str
    def __init__(self, cordoned: bool = ..., reason: _Optional[str] = ..., since: _Optional[float] = ..., taints: _Optional[_Iterable[str]] = ..., own_taints: _Optional[_Iterable[str]] = ..., holds: _Optional[_Mapping[str, Hold]] = ..., weight: _Optional[float] = ..., edited_by: _Optional[str] = ..., instance: _Optional[str] = ..., drain_since: _Optional[float] = ..., recount: _Optional[float] = ..., restart: _Optional[str] = ..., rollout: _Optional[str] = ..., lease: _Optional[str] = ..., gone_since: _Optional[float] = ..., absorbed: _Optional[str] = ...) -> None: ...

class Hold(_message.Message):
    __slots__ = ("by", "since", "reason", "until", "target", "lease")
    BY_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    by: str
    since: float
    reason: str
    until: float
    target: str
    lease: str
    def __init__(self, by: _Optional[str] = ..., since: _Optional[float] = ..., reason: _Optional[str] = ..., until: _Optional[float] = ..., target: _Optional[str] = ..., lease: _Optional[str] = ...) -> None: ...

class Exclusion(_message.Message):
    __slots__ = ("name", "state", "reason", "url", "worker", "lifecycle", "mark", "unconfirmed", "owner", "exposed", "last_words")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    URL_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    LIFECYCLE_FIELD_NUMBER: _ClassVar[int]
    MARK_FIELD_NUMBER: _ClassVar[int]
    UNCONFIRMED_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    EXPOSED_FIELD_NUMBER: _ClassVar[int]
    LAST_WORDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    state: str
    reason: str
    url: str
    worker: Worker
    lifecycle: Lifecycle
    mark: Mark
    unconfirmed: bool
    owner: str
    exposed: bool
    last_words: LastWords
    def __init__(self, name: _Optional[str] = ..., state: _Optional[str] = ..., reason: _Optional[str] = ..., url: _Optional[str] = ..., worker: _Optional[_Union[Worker, _Mapping]] = ..., lifecycle: _Optional[_Union[Lifecycle, _Mapping]] = ..., mark: _Optional[_Union[Mark, _Mapping]] = ..., unconfirmed: bool = ..., owner: _Optional[str] = ..., exposed: bool = ..., last_words: _Optional[_Union[LastWords, _Mapping]] = ...) -> None: ...

class Capacity(_message.Message):
    __slots__ = ("max_num_seqs", "total_kv_blocks")
    MAX_NUM_SEQS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_KV_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    max_num_seqs: int
    total_kv_blocks: int
    def __init__(self, max_num_seqs: _Optional[int] = ..., total_kv_blocks: _Optional[int] = ...) -> None: ...

class Group(_message.Message):
    __slots__ = ("name", "size", "launch", "members", "ready_members", "lacks", "capacity", "ready", "failure", "incarnation")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    LAUNCH_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    READY_MEMBERS_FIELD_NUMBER: _ClassVar[int]
    LACKS_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    name: str
    size: int
    launch: int
    members: _containers.RepeatedScalarFieldContainer[str]
    ready_members: int
    lacks: str
    capacity: Capacity
    ready: bool
    failure: str
    incarnation: str
    def __init__(self, name: _Optional[str] = ..., size: _Optional[int] = ..., launch: _Optional[int] = ..., members: _Optional[_Iterable[str]] = ..., ready_members: _Optional[int] = ..., lacks: _Optional[str] = ..., capacity: _Optional[_Union[Capacity, _Mapping]] = ..., ready: bool = ..., failure: _Optional[str] = ..., incarnation: _Optional[str] = ...) -> None: ...

class Manifest(_message.Message):
    __slots__ = ("name", "namespace", "model", "min_ready", "splits", "unconfirmed")
    NAME_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MIN_READY_FIELD_NUMBER: _ClassVar[int]
    SPLITS_FIELD_NUMBER: _ClassVar[int]
    UNCONFIRMED_FIELD_NUMBER: _ClassVar[int]
    name: str
    namespace: str
    model: str
    min_ready: int
    splits: _containers.RepeatedCompositeFieldContainer[Split]
    unconfirmed: bool
    def __init__(self, name: _Optional[str] = ..., namespace: _Optional[str] = ..., model: _Optional[str] = ..., min_ready: _Optional[int] = ..., splits: _Optional[_Iterable[_Union[Split, _Mapping]]] = ..., unconfirmed: bool = ...) -> None: ...

class Split(_message.Message):
    __slots__ = ("where", "percent")
    WHERE_FIELD_NUMBER: _ClassVar[int]
    PERCENT_FIELD_NUMBER: _ClassVar[int]
    where: _containers.RepeatedScalarFieldContainer[str]
    percent: float
    def __init__(self, where: _Optional[_Iterable[str]] = ..., percent: _Optional[float] = ...) -> None: ...

class ExplainRequest(_message.Message):
    __slots__ = ("worker",)
    WORKER_FIELD_NUMBER: _ClassVar[int]
    worker: str
    def __init__(self, worker: _Optional[str] = ...) -> None: ...

class Explanation(_message.Message):
    __slots__ = ("revision", "status", "worker", "exclusion", "group", "bad_records")
    REVISION_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    EXCLUSION_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    BAD_RECORDS_FIELD_NUMBER: _ClassVar[int]
    revision: int
    status: Status
    worker: Worker
    exclusion: Exclusion
    group: Group
    bad_records: _containers.RepeatedCompositeFieldContainer[Exclusion]
    def __init__(self, revision: _Optional[int] = ..., status: _Optional[_Union[Status, str]] = ..., worker: _Optional[_Union[Worker, _Mapping]] = ..., exclusion: _Optional[_Union[Exclusion, _Mapping]] = ..., group: _Optional[_Union[Group, _Mapping]] = ..., bad_records: _Optional[_Iterable[_Union[Exclusion, _Mapping]]] = ...) -> None: ...

class Models(_message.Message):
    __slots__ = ("revision", "status", "models")
    REVISION_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    revision: int
    status: Status
    models: _containers.RepeatedCompositeFieldContainer[Model]
    def __init__(self, revision: _Optional[int] = ..., status: _Optional[_Union[Status, str]] = ..., models: _Optional[_Iterable[_Union[Model, _Mapping]]] = ...) -> None: ...

class Model(_message.Message):
    __slots__ = ("namespace", "name", "ready", "lacks", "roles", "capacity", "differing", "min_ready", "below_minimum", "since", "causes")
    class RolesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    LACKS_FIELD_NUMBER: _ClassVar[int]
    ROLES_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    DIFFERING_FIELD_NUMBER: _ClassVar[int]
    MIN_READY_FIELD_NUMBER: _ClassVar[int]
    BELOW_MINIMUM_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    CAUSES_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    name: str
    ready: bool
    lacks: _containers.RepeatedScalarFieldContainer[str]
    roles: _containers.ScalarMap[str, int]
    capacity: Capacity
    differing: _containers.RepeatedScalarFieldContainer[str]
    min_ready: int
    below_minimum: _containers.RepeatedScalarFieldContainer[str]
    since: float
    causes: _containers.RepeatedCompositeFieldContainer[Cause]
    def __init__(self, namespace: _Optional[str] = ..., name: _Optional[str] = ..., ready: bool = ..., lacks: _Optional[_Iterable[str]] = ..., roles: _Optional[_Mapping[str, int]] = ..., capacity: _Optional[_Union[Capacity, _Mapping]] = ..., differing: _Optional[_Iterable[str]] = ..., min_ready: _Optional[int] = ..., below_minimum: _Optional[_Iterable[str]] = ..., since: _Optional[float] = ..., causes: _Optional[_Iterable[_Union[Cause, _Mapping]]] = ...) -> None: ...

class Cause(_message.Message):
    __slots__ = ("worker", "url", "state", "reason", "since")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    URL_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    worker: str
    url: str
    state: str
    reason: str
    since: float
    def __init__(self, worker: _Optional[str] = ..., url: _Optional[str] = ..., state: _Optional[str] = ..., reason: _Optional[str] = ..., since: _Optional[float] = ...) -> None: ...

class PruneRequest(_message.Message):
    __slots__ = ("scope", "model")
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    scope: str
    model: str
    def __init__(self, scope: _Optional[str] = ..., model: _Optional[str] = ...) -> None: ...

class EventsRequest(_message.Message):
    __slots__ = ("scope", "worker", "model", "since", "until", "last", "follow", "log", "after", "resume_at")
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    FOLLOW_FIELD_NUMBER: _ClassVar[int]
    LOG_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    RESUME_AT_FIELD_NUMBER: _ClassVar[int]
    scope: str
    worker: str
    model: str
    since: float
    until: float
    last: int
    follow: bool
    log: str
    after: int
    resume_at: float
    def __init__(self, scope: _Optional[str] = ..., worker: _Optional[str] = ..., model: _Optional[str] = ..., since: _Optional[float] = ..., until: _Optional[float] = ..., last: _Optional[int] = ..., follow: bool = ..., log: _Optional[str] = ..., after: _Optional[int] = ..., resume_at: _Optional[float] = ...) -> None: ...

class EventBatch(_message.Message):
    __slots__ = ("events", "log", "end", "time")
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    LOG_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    events: _containers.RepeatedCompositeFieldContainer[Event]
    log: str
    end: int
    time: float
    def __init__(self, events: _Optional[_Iterable[_Union[Event, _Mapping]]] = ..., log: _Optional[str] = ..., end: _Optional[int] = ..., time: _Optional[float] = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("number", "time", "revision", "kind", "message", "worker", "url", "namespace", "model", "role", "state", "by", "exit_status", "alarm", "began")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    URL_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    BY_FIELD_NUMBER: _ClassVar[int]
    EXIT_STATUS_FIELD_NUMBER: _ClassVar[int]
    ALARM_FIELD_NUMBER: _ClassVar[int]
    BEGAN_FIELD_NUMBER: _ClassVar[int]
    number: int
    time: float
    revision: int
    kind: str
    message: str
    worker: str
    url: str
    namespace: str
    model: str
    role: str
    state: str
    by: str
    exit_status: int
    alarm: str
    began: float
    def __init__(self, number: _Optional[int] = ..., time: _Optional[float] = ..., revision: _Optional[int] = ..., kind: _Optional[str] = ..., message: _Optional[str] = ..., worker: _Optional[str] = ..., url: _Optional[str] = ..., namespace: _Optional[str] = ..., model: _Optional[str] = ..., role: _Optional[str] = ..., state: _Optional[str] = ..., by: _Optional[str] = ..., exit_status: _Optional[int] = ..., alarm: _Optional[str] = ..., began: _Optional[float] = ...) -> None: ...

class Target(_message.Message):
    __slots__ = ("worker", "scope", "selector", "dry_run", "hold")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    SELECTOR_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    HOLD_FIELD_NUMBER: _ClassVar[int]
    worker: str
    scope: str
    selector: Selector
    dry_run: bool
    hold: str
    def __init__(self, worker: _Optional[str] = ..., scope: _Optional[str] = ..., selector: _Optional[_Union[Selector, _Mapping]] = ..., dry_run: bool = ..., hold: _Optional[str] = ...) -> None: ...

class TaintRequest(_message.Message):
    __slots__ = ("target", "edit", "taints")
    class Edit(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        EDIT_UNSPECIFIED: _ClassVar[TaintRequest.Edit]
        ADD: _ClassVar[TaintRequest.Edit]
        REMOVE: _ClassVar[TaintRequest.Edit]
        SET: _ClassVar[TaintRequest.Edit]
    EDIT_UNSPECIFIED: TaintRequest.Edit
    ADD: TaintRequest.Edit
    REMOVE: TaintRequest.Edit
    SET: TaintRequest.Edit
    TARGET_FIELD_NUMBER: _ClassVar[int]
    EDIT_FIELD_NUMBER: _ClassVar[int]
    TAINTS_FIELD_NUMBER: _ClassVar[int]
    target: Target
    edit: TaintRequest.Edit
    taints: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, target: _Optional[_Union[Target, _Mapping]] = ..., edit: _Optional[_Union[TaintRequest.Edit, str]] = ..., taints: _Optional[_Iterable[str]] = ...) -> None: ...

class WeightRequest(_message.Message):
    __slots__ = ("target", "weight")
    TARGET_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    target: Target
    weight: float
    def __init__(self, target: _Optional[_Union[Target, _Mapping]] = ..., weight: _Optional[float] = ...) -> None: ...

class CordonRequest(_message.Message):
    __slots__ = ("target", "reason", "force", "duration", "wait")
    TARGET_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    DURATION_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    target: Target
    reason: str
    force: bool
    duration: float
    wait: bool
    def __init__(self, target: _Optional[_Union[Target, _Mapping]] = ..., reason: _Optional[str] = ..., force: bool = ..., duration: _Optional[float] = ..., wait: bool = ...) -> None: ...

class Outcome(_message.Message):
    __slots__ = ("worker", "changed", "error", "note", "unsure")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    CHANGED_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    UNSURE_FIELD_NUMBER: _ClassVar[int]
    worker: str
    changed: bool
    error: str
    note: str
    unsure: bool
    def __init__(self, worker: _Optional[str] = ..., changed: bool = ..., error: _Optional[str] = ..., note: _Optional[str] = ..., unsure: bool = ...) -> None: ...

class DrainProgress(_message.Message):
    __slots__ = ("worker", "phase", "in_flight", "waiting_for", "note", "is_cordoned", "frontends_let_go")
    class Phase(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        PHASE_UNSPECIFIED: _ClassVar[DrainProgress.Phase]
        BUSY: _ClassVar[DrainProgress.Phase]
        IDLE: _ClassVar[DrainProgress.Phase]
        UNKNOWN: _ClassVar[DrainProgress.Phase]
    PHASE_UNSPECIFIED: DrainProgress.Phase
    BUSY: DrainProgress.Phase
    IDLE: DrainProgress.Phase
    UNKNOWN: DrainProgress.Phase
    WORKER_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    IN_FLIGHT_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    IS_CORDONED_FIELD_NUMBER: _ClassVar[int]
    FRONTENDS_LET_GO_FIELD_NUMBER: _ClassVar[int]
    worker: str
    phase: DrainProgress.Phase
    in_flight: int
    waiting_for: _containers.RepeatedScalarFieldContainer[str]
    note: str
    is_cordoned: bool
    frontends_let_go: bool
    def __init__(self, worker: _Optional[str] = ..., phase: _Optional[_Union[DrainProgress.Phase, str]] = ..., in_flight: _Optional[int] = ..., waiting_for: _Optional[_Iterable[str]] = ..., note: _Optional[str] = ..., is_cordoned: bool = ..., frontends_let_go: bool = ...) -> None: ...
