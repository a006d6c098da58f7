from google.protobuf import any_pb2 as _any_pb2
from google.protobuf import duration_pb2 as _duration_pb2
from google.protobuf import struct_pb2 as _struct_pb2
from google.protobuf import wrappers_pb2 as _wrappers_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DiscoveryRequest(_message.Message):
    __slots__ = ("version_info", "node", "resource_names", "type_url", "response_nonce", "error_detail")
    class Status(_message.Message):
        __slots__ = ("message",)
        MESSAGE_FIELD_NUMBER: _ClassVar[int]
        message: str
        def __init__(self, message: _Optional[str] = ...) -> None: ...
    VERSION_INFO_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    RESOURCE_NAMES_FIELD_NUMBER: _ClassVar[int]
    TYPE_URL_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_NONCE_FIELD_NUMBER: _ClassVar[int]
    ERROR_DETAIL_FIELD_NUMBER: _ClassVar[int]
    version_info: str
    node: Node
    resource_names: _containers.RepeatedScalarFieldContainer[str]
    type_url: str
    response_nonce: str
    error_detail: DiscoveryRequest.Status
    def __init__(self, version_info: _Optional[str] = ..., node: _Optional[_Union[Node, _Mapping]] = ..., resource_names: _Optional[_Iterable[str]] = ..., type_url: _Optional[str] = ..., response_nonce: _Optional[str] = ..., error_detail: _Optional[_Union[DiscoveryRequest.Status, _Mapping]] = ...) -> None: ...

class DiscoveryResponse(_message.Message):
    __slots__ = ("version_info", "resources", "type_url", "nonce")
    VERSION_INFO_FIELD_NUMBER: _ClassVar[int]
    RESOURCES_FIELD_NUMBER: _ClassVar[int]
    TYPE_URL_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    version_info: str
    resources: _containers.RepeatedCompositeFieldContainer[_any_pb2.Any]
    type_url: str
    nonce: str
    def __init__(self, version_info: _Optional[str] = ..., resources: _Optional[_Iterable[_Union[_any_pb2.Any, _Mapping]]] = ..., type_url: _Optional[str] = ..., nonce: _Optional[str] = ...) -> None: ...

class Node(_message.Message):
    __slots__ = ("id", "metadata", "user_agent_name", "user_agent_build_version")
    class Version(_message.Message):
        __slots__ = ("major_number", "minor_number")
        MAJOR_NUMBER_FIELD_NUMBER: _ClassVar[int]
        MINOR_NUMBER_FIELD_NUMBER: _ClassVar[int]
        major_number: int
        minor_number: int
        def __init__(self, major_number: _Optional[int] = ..., minor_number: _Optional[int] = ...) -> None: ...
    class Build(_message.Message):
        __slots__ = ("version",)
        VERSION_FIELD_NUMBER: _ClassVar[int]
        version: Node.Version
        def __init__(self, version: _Optional[_Union[Node.Version, _Mapping]] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    USER_AGENT_NAME_FIELD_NUMBER: _ClassVar[int]
    USER_AGENT_BUILD_VERSION_FIELD_NUMBER: _ClassVar[int]
    id: str
    metadata: _struct_pb2.Struct
    user_agent_name: str
    user_agent_build_version: Node.Build
    def __init__(self, id: _Optional[str] = ..., metadata: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., user_agent_name: _Optional[str] = ..., user_agent_build_version: _Optional[_Union[Node.Build, _Mapping]] = ...) -> None: ...

class Extension(_message.Message):
    __slots__ = ("name", "typed_config")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TYPED_CONFIG_FIELD_NUMBER: _ClassVar[int]
    name: str
    typed_config: _any_pb2.Any
    def __init__(self, name: _Optional[str] = ..., typed_config: _Optional[_Union[_any_pb2.Any, _Mapping]] = ...) -> None: ...

class Cluster(_message.Message):
    __slots__ = ("name", "type", "eds_cluster_config", "connect_timeout", "lb_policy", "circuit_breakers", "common_lb_config", "upstream_connection_options", "typed_extension_protocol_options", "transport_socket_matches", "maglev_lb_config")
    class Source(_message.Message):
        __slots__ = ("ads", "initial_fetch_timeout", "resource_api_version")
        ADS_FIELD_NUMBER: _ClassVar[int]
        INITIAL_FETCH_TIMEOUT_FIELD_NUMBER: _ClassVar[int]
        RESOURCE_API_VERSION_FIELD_NUMBER: _ClassVar[int]
        ads: Empty
        initial_fetch_timeout: _duration_pb2.Duration
        resource_api_version: int
        def __init__(self, ads: _Optional[_Union[Empty, _Mapping]] = ..., initial_fetch_timeout: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., resource_api_version: _Optional[int] = ...) -> None: ...
    class Eds(_message.Message):
        __slots__ = ("eds_config", "service_name")
        EDS_CONFIG_FIELD_NUMBER: _ClassVar[int]
        SERVICE_NAME_FIELD_NUMBER: _ClassVar[int]
        eds_config: Cluster.Source
        service_name: str
        def __init__(self, eds_config: _Optional[_Union[Cluster.Source, _Mapping]] = ..., service_name: _Optional[str] = ...) -> None: ...
    class Thresholds(_message.Message):
        __slots__ = ("max_connections", "max_pending_requests", "max_requests", "max_retries")
        MAX_CONNECTIONS_FIELD_NUMBER: _ClassVar[int]
        MAX_PENDING_REQUESTS_FIELD_NUMBER: _ClassVar[int]
        MAX_REQUESTS_FIELD_NUMBER: _ClassVar[int]
        MAX_RETRIES_FIELD_NUMBER: _ClassVar[int]
        max_connections: _wrappers_pb2.UInt32Value
        max_pending_requests: _wrappers_pb2.UInt32Value
        max_requests: _wrappers_pb2.UInt32Value
        max_retries: _wrappers_pb2.UInt32Value
        def __init__(self, max_connections: _Optional[_Union[_wrappers_pb2.UInt32Value, _Mapping]] = ..., max_pending_requests: _Optional[_Union[_wrappers_pb2.UInt32Value, _Mapping]] = ..., max_requests: _Optional[_Union[_wrappers_pb2.UInt32Value, _Mapping]] = ..., max_retries: _Optional[_Union[_wrappers_pb2.UInt32Value, _Mapping]] = ...) -> None: ...
    class CircuitBreakers(_message.Message):
        __slots__ = ("thresholds",)
        THRESHOLDS_FIELD_NUMBER: _ClassVar[int]
        thresholds: _containers.RepeatedCompositeFieldContainer[Cluster.Thresholds]
        def __init__(self, thresholds: _Optional[_Iterable[_Union[Cluster.Thresholds, _Mapping]]] = ...) -> None: ...
    class Hashing(_message.Message):
        __slots__ = ("hash_balance_factor",)
        HASH_BALANCE_FACTOR_FIELD_NUMBER: _ClassVar[int]
        hash_balance_factor: _wrappers_pb2.UInt32Value
        def __init__(self, hash_balance_factor: _Optional[_Union[_wrappers_pb2.UInt32Value, _Mapping]] = ...) -> None: ...
    class Balancing(_message.Message):
        __slots__ = ("healthy_panic_threshold", "locality_weighted_lb_config", "update_merge_window", "consistent_hashing_lb_config")
        HEALTHY_PANIC_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
        LOCALITY_WEIGHTED_LB_CONFIG_FIELD_NUMBER: _ClassVar[int]
        UPDATE_MERGE_WINDOW_FIELD_NUMBER: _ClassVar[int]
        CONSISTENT_HASHING_LB_CONFIG_FIELD_NUMBER: _ClassVar[int]
        healthy_panic_threshold: _wrappers_pb2.DoubleValue
        locality_weighted_lb_config: Empty
        update_merge_window: _duration_pb2.Duration
        consistent_hashing_lb_config: Cluster.Hashing
        def __init__(self, healthy_panic_threshold: _Optional[_Union[_wrappers_pb2.DoubleValue, _Mapping]] = ..., locality_weighted_lb_config: _Optional[_Union[Empty, _Mapping]] = ..., update_merge_window: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., consistent_hashing_lb_config: _Optional[_Union[Cluster.Hashing, _Mapping]] = ...) -> None: ...
    class Keepalive(_message.Message):
        __slots__ = ("keepalive_probes", "keepalive_time", "keepalive_interval")
        KEEPALIVE_PROBES_FIELD_NUMBER: _ClassVar[int]
        KEEPALIVE_TIME_FIELD_NUMBER: _ClassVar[int]
        KEEPALIVE_INTERVAL_FIELD_NUMBER: _ClassVar[int]
        keepalive_probes: _wrappers_pb2.UInt32Value
        keepalive_time: _wrappers_pb2.UInt32Value
        keepalive_interval: _wrappers_pb2.UInt32Value
        def __init__(self, keepalive_probes: _Optional[_Union[_wrappers_pb2.UInt32Value, _Mapping]] = ..., keepalive_time: _Optional[_Union[_wrappers_pb2.UInt32Value, _Mapping]] = ..., keepalive_interval: _Optional[_Union[_wrappers_pb2.UInt32Value, _Mapping]] = ...) -> None: ...
    class ConnectionOptions(_message.Message):
        __slots__ = ("tcp_keepalive",)
        TCP_KEEPALIVE_FIELD_NUMBER: _ClassVar[int]
        tcp_keepalive: Cluster.Keepalive
        def __init__(self, tcp_keepalive: _Optional[_Union[Cluster.Keepalive, _Mapping]] = ...) -> None: ...
    class SocketMatch(_message.Message):
        __slots__ = ("name", "match", "transport_socket")
        NAME_FIELD_NUMBER: _ClassVar[int]
        MATCH_FIELD_NUMBER: _ClassVar[int]
        TRANSPORT_SOCKET_FIELD_NUMBER: _ClassVar[int]
        name: str
        match: _struct_pb2.Struct
        transport_socket: Extension
        def __init__(self, name: _Optional[str] = ..., match: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., transport_socket: _Optional[_Union[Extension, _Mapping]] = ...) -> None: ...
    class Maglev(_message.Message):
        __slots__ = ("table_size",)
        TABLE_SIZE_FIELD_NUMBER: _ClassVar[int]
        table_size: _wrappers_pb2.UInt64Value
        def __init__(self, table_size: _Optional[_Union[_wrappers_pb2.UInt64Value, _Mapping]] = ...) -> None: ...
    class TypedExtensionProtocolOptionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _any_pb2.Any
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_any_pb2.Any, _Mapping]] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    EDS_CLUSTER_CONFIG_FIELD_NUMBER: _ClassVar[int]
    CONNECT_TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    LB_POLICY_FIELD_NUMBER: _ClassVar[int]
    CIRCUIT_BREAKERS_FIELD_NUMBER: _ClassVar[int]
    COMMON_LB_CONFIG_FIELD_NUMBER: _ClassVar[int]
    UPSTREAM_CONNECTION_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    TYPED_EXTENSION_PROTOCOL_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_SOCKET_MATCHES_FIELD_NUMBER: _ClassVar[int]
    MAGLEV_LB_CONFIG_FIELD_NUMBER: _ClassVar[int]
    name: str
    type: int
    eds_cluster_config: Cluster.Eds
    connect_timeout: _duration_pb2.Duration
    lb_policy: int
    circuit_breakers: Cluster.CircuitBreakers
    common_lb_config: Cluster.Balancing
    upstream_connection_options: Cluster.ConnectionOptions
    typed_extension_protocol_options: _containers.MessageMap[str, _any_pb2.Any]
    transport_socket_matches: _containers.RepeatedCompositeFieldContainer[Cluster.SocketMatch]
    maglev_lb_config: Cluster.Maglev
    def __init__(self, name: _Optional[str] = ..., type: _Optional[int] = ..., eds_cluster_config: _Optional[_Union[Cluster.Eds, _Mapping]] = ..., connect_timeout: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., lb_policy: _Optional[int] = ..., circuit_breakers: _Optional[_Union[Cluster.CircuitBreakers, _Mapping]] = ..., common_lb_config: _Optional[_Union[Cluster.Balancing, _Mapping]] = ..., upstream_connection_options: _Optional[_Union[Cluster.ConnectionOptions, _Mapping]] = ..., typed_extension_protocol_options: _Optional[_Mapping[str, _any_pb2.Any]] = ..., transport_socket_matches: _Optional[_Iterable[_Union[Cluster.SocketMatch, _Mapping]]] = ..., maglev_lb_config: _Optional[_Union[Cluster.Maglev, _Mapping]] = ...) -> None: ...

class HttpProtocolOptions(_message.Message):
    __slots__ = ("common_http_protocol_options", "explicit_http_config")
    class Common(_message.Message):
        __slots__ = ("max_requests_per_connection",)
        MAX_REQUESTS_PER_CONNECTION_FIELD_NUMBER: _ClassVar[int]
        max_requests_per_connection: _wrappers_pb2.UInt32Value
        def __init__(self, max_requests_per_connection: _Optional[_Union[_wrappers_pb2.UInt32Value, _Mapping]] = ...) -> None: ...
    class Explicit(_message.Message):
        __slots__ = ("http_protocol_options",)
        HTTP_PROTOCOL_OPTIONS_FIELD_NUMBER: _ClassVar[int]
        http_protocol_options: Empty
        def __init__(self, http_protocol_options: _Optional[_Union[Empty, _Mapping]] = ...) -> None: ...
    COMMON_HTTP_PROTOCOL_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    EXPLICIT_HTTP_CONFIG_FIELD_NUMBER: _ClassVar[int]
    common_http_protocol_options: HttpProtocolOptions.Common
    explicit_http_config: HttpProtocolOptions.Explicit
    def __init__(self, common_http_protocol_options: _Optional[_Union[HttpProtocolOptions.Common, _Mapping]] = ..., explicit_http_config: _Optional[_Union[HttpProtocolOptions.Explicit, _Mapping]] = ...) -> None: ...

class UpstreamTlsContext(_message.Message):
    __slots__ = ("common_tls_context", "auto_host_sni", "auto_sni_san_validation")
    class Versions(_message.Message):
        __slots__ = ("tls_maximum_protocol_version",)
        TLS_MAXIMUM_PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
        tls_maximum_protocol_version: int
        def __init__(self, tls_maximum_protocol_version: _Optional[int] = ...) -> None: ...
    class Secret(_message.Message):
        __slots__ = ("name",)
        NAME_FIELD_NUMBER: _ClassVar[int]
        name: str
        def __init__(self, name: _Optional[str] = ...) -> None: ...
    class Common(_message.Message):
        __slots__ = ("tls_params", "validation_context_sds_secret_config")
        TLS_PARAMS_FIELD_NUMBER: _ClassVar[int]
        VALIDATION_CONTEXT_SDS_SECRET_CONFIG_FIELD_NUMBER: _ClassVar[int]
        tls_params: UpstreamTlsContext.Versions
        validation_context_sds_secret_config: UpstreamTlsContext.Secret
        def __init__(self, tls_params: _Optional[_Union[UpstreamTlsContext.Versions, _Mapping]] = ..., validation_context_sds_secret_config: _Optional[_Union[UpstreamTlsContext.Secret, _Mapping]] = ...) -> None: ...
    COMMON_TLS_CONTEXT_FIELD_NUMBER: _ClassVar[int]
    AUTO_HOST_SNI_FIELD_NUMBER: _ClassVar[int]
    AUTO_SNI_SAN_VALIDATION_FIELD_NUMBER: _ClassVar[int]
    common_tls_context: UpstreamTlsContext.Common
    auto_host_sni: bool
    auto_sni_san_validation: bool
    def __init__(self, common_tls_context: _Optional[_Union[UpstreamTlsContext.Common, _Mapping]] = ..., auto_host_sni: bool = ..., auto_sni_san_validation: bool = ...) -> None: ...

class ClusterLoadAssignment(_message.Message):
    __slots__ = ("cluster_name", "endpoints")
    CLUSTER_NAME_FIELD_NUMBER: _ClassVar[int]
    ENDPOINTS_FIELD_NUMBER: _ClassVar[int]
    cluster_name: str
    endpoints: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, cluster_name: _Optional[str] = ..., endpoints: _Optional[_Iterable[bytes]] = ...) -> None: ...

class LocalityLbEndpoints(_message.Message):
    __slots__ = ("locality", "lb_endpoints", "load_balancing_weight")
    class Locality(_message.Message):
        __slots__ = ("sub_zone",)
        SUB_ZONE_FIELD_NUMBER: _ClassVar[int]
        sub_zone: str
        def __init__(self, sub_zone: _Optional[str] = ...) -> None: ...
    LOCALITY_FIELD_NUMBER: _ClassVar[int]
    LB_ENDPOINTS_FIELD_NUMBER: _ClassVar[int]
    LOAD_BALANCING_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    locality: LocalityLbEndpoints.Locality
    lb_endpoints: _containers.RepeatedCompositeFieldContainer[LbEndpoint]
    load_balancing_weight: _wrappers_pb2.UInt32Value
    def __init__(self, locality: _Optional[_Union[LocalityLbEndpoints.Locality, _Mapping]] = ..., lb_endpoints: _Optional[_Iterable[_Union[LbEndpoint, _Mapping]]] = ..., load_balancing_weight: _Optional[_Union[_wrappers_pb2.UInt32Value, _Mapping]] = ...) -> None: ...

class LbEndpoint(_message.Message):
    __slots__ = ("endpoint", "metadata")
    class SocketAddress(_message.Message):
        __slots__ = ("address", "port_value")
        ADDRESS_FIELD_NUMBER: _ClassVar[int]
        PORT_VALUE_FIELD_NUMBER: _ClassVar[int]
        address: str
        port_value: int
        def __init__(self, address: _Optional[str] = ..., port_value: _Optional[int] = ...) -> None: ...
    class Address(_message.Message):
        __slots__ = ("socket_address",)
        SOCKET_ADDRESS_FIELD_NUMBER: _ClassVar[int]
        socket_address: LbEndpoint.SocketAddress
        def __init__(self, socket_address: _Optional[_Union[LbEndpoint.SocketAddress, _Mapping]] = ...) -> None: ...
    class AdditionalAddress(_message.Message):
        __slots__ = ("address",)
        ADDRESS_FIELD_NUMBER: _ClassVar[int]
        address: LbEndpoint.Address
        def __init__(self, address: _Optional[_Union[LbEndpoint.Address, _Mapping]] = ...) -> None: ...
    class Endpoint(_message.Message):
        __slots__ = ("address", "hostname", "additional_addresses")
        ADDRESS_FIELD_NUMBER: _ClassVar[int]
        HOSTNAME_FIELD_NUMBER: _ClassVar[int]
        ADDITIONAL_ADDRESSES_FIELD_NUMBER: _ClassVar[int]
        address: LbEndpoint.Address
        hostname: str
        additional_addresses: _containers.RepeatedCompositeFieldContainer[LbEndpoint.AdditionalAddress]
        def __init__(self, address: _Optional[_Union[LbEndpoint.Address, _Mapping]] = ..., hostname: _Optional[str] = ..., additional_addresses: _Optional[_Iterable[_Union[LbEndpoint.AdditionalAddress, _Mapping]]] = ...) -> None: ...
    class Metadata(_message.Message):
        __slots__ = ("filter_metadata",)
        class FilterMetadataEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: _struct_pb2.Struct
            def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ...) -> None: ...
        FILTER_METADATA_FIELD_NUMBER: _ClassVar[int]
        filter_metadata: _containers.MessageMap[str, _struct_pb2.Struct]
        def __init__(self, filter_metadata: _Optional[_Mapping[str, _struct_pb2.Struct]] = ...) -> None: ...
    ENDPOINT_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    endpoint: LbEndpoint.Endpoint
    metadata: LbEndpoint.Metadata
    def __init__(self, endpoint: _Optional[_Union[LbEndpoint.Endpoint, _Mapping]] = ..., metadata: _Optional[_Union[LbEndpoint.Metadata, _Mapping]] = ...) -> None: ...

class RouteConfiguration(_message.Message):
    __slots__ = ("name", "virtual_hosts", "request_headers_to_remove", "max_direct_response_body_size_bytes")
    class VirtualHost(_message.Message):
        __slots__ = ("name", "domains", "routes")
        NAME_FIELD_NUMBER: _ClassVar[int]
        DOMAINS_FIELD_NUMBER: _ClassVar[int]
        ROUTES_FIELD_NUMBER: _ClassVar[int]
        name: str
        domains: _containers.RepeatedScalarFieldContainer[str]
        routes: _containers.RepeatedCompositeFieldContainer[Route]
        def __init__(self, name: _Optional[str] = ..., domains: _Optional[_Iterable[str]] = ..., routes: _Optional[_Iterable[_Union[Route, _Mapping]]] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    VIRTUAL_HOSTS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_HEADERS_TO_REMOVE_FIELD_NUMBER: _ClassVar[int]
    MAX_DIRECT_RESPONSE_BODY_SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    virtual_hosts: _containers.RepeatedCompositeFieldContainer[RouteConfiguration.VirtualHost]
    request_headers_to_remove: _containers.RepeatedScalarFieldContainer[str]
    max_direct_response_body_size_bytes: _wrappers_pb2.UInt32Value
    def __init__(self, name: _Optional[str] = ..., virtual_hosts: _Optional[_Iterable[_Union[RouteConfiguration.VirtualHost, _Mapping]]] = ..., request_headers_to_remove: _Optional[_Iterable[str]] = ..., max_direct_response_body_size_bytes: _Optional[_Union[_wrappers_pb2.UInt32Value, _Mapping]] = ...) -> None: ...

class Route(_message.Message):
    __slots__ = ("match", "route", "direct_response", "response_headers_to_add")
    class Regex(_message.Message):
        __slots__ = ("regex",)
        REGEX_FIELD_NUMBER: _ClassVar[int]
        regex: str
        def __init__(self, regex: _Optional[str] = ...) -> None: ...
    class HeaderMatcher(_message.Message):
        __slots__ = ("name", "present_match")
        NAME_FIELD_NUMBER: _ClassVar[int]
        PRESENT_MATCH_FIELD_NUMBER: _ClassVar[int]
        name: str
        present_match: bool
        def __init__(self, name: _Optional[str] = ..., present_match: bool = ...) -> None: ...
    class Match(_message.Message):
        __slots__ = ("prefix", "headers", "safe_regex")
        PREFIX_FIELD_NUMBER: _ClassVar[int]
        HEADERS_FIELD_NUMBER: _ClassVar[int]
        SAFE_REGEX_FIELD_NUMBER: _ClassVar[int]
        prefix: str
        headers: _containers.RepeatedCompositeFieldContainer[Route.HeaderMatcher]
        safe_regex: Route.Regex
        def __init__(self, prefix: _Optional[str] = ..., headers: _Optional[_Iterable[_Union[Route.HeaderMatcher, _Mapping]]] = ..., safe_regex: _Optional[_Union[Route.Regex, _Mapping]] = ...) -> None: ...
    class RetryPolicy(_message.Message):
        __slots__ = ("retry_on", "num_retries", "retry_host_predicate", "host_selection_retry_max_attempts")
        RETRY_ON_FIELD_NUMBER: _ClassVar[int]
        NUM_RETRIES_FIELD_NUMBER: _ClassVar[int]
        RETRY_HOST_PREDICATE_FIELD_NUMBER: _ClassVar[int]
        HOST_SELECTION_RETRY_MAX_ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
        retry_on: str
        num_retries: _wrappers_pb2.UInt32Value
        retry_host_predicate: _containers.RepeatedCompositeFieldContainer[Extension]
        host_selection_retry_max_attempts: int
        def __init__(self, retry_on: _Optional[str] = ..., num_retries: _Optional[_Union[_wrappers_pb2.UInt32Value, _Mapping]] = ..., retry_host_predicate: _Optional[_Iterable[_Union[Extension, _Mapping]]] = ..., host_selection_retry_max_attempts: _Optional[int] = ...) -> None: ...
    class HashPolicy(_message.Message):
        __slots__ = ("header",)
        class Header(_message.Message):
            __slots__ = ("header_name",)
            HEADER_NAME_FIELD_NUMBER: _ClassVar[int]
            header_name: str
            def __init__(self, header_name: _Optional[str] = ...) -> None: ...
        HEADER_FIELD_NUMBER: _ClassVar[int]
        header: Route.HashPolicy.Header
        def __init__(self, header: _Optional[_Union[Route.HashPolicy.Header, _Mapping]] = ...) -> None: ...
    class Action(_message.Message):
        __slots__ = ("cluster", "cluster_header", "auto_host_rewrite", "timeout", "retry_policy", "hash_policy", "cluster_not_found_response_code")
        CLUSTER_FIELD_NUMBER: _ClassVar[int]
        CLUSTER_HEADER_FIELD_NUMBER: _ClassVar[int]
        AUTO_HOST_REWRITE_FIELD_NUMBER: _ClassVar[int]
        TIMEOUT_FIELD_NUMBER: _ClassVar[int]
        RETRY_POLICY_FIELD_NUMBER: _ClassVar[int]
        HASH_POLICY_FIELD_NUMBER: _ClassVar[int]
        CLUSTER_NOT_FOUND_RESPONSE_CODE_FIELD_NUMBER: _ClassVar[int]
        cluster: str
        cluster_header: str
        auto_host_rewrite: _wrappers_pb2.BoolValue
        timeout: _duration_pb2.Duration
        retry_policy: Route.RetryPolicy
        hash_policy: _containers.RepeatedCompositeFieldContainer[Route.HashPolicy]
        cluster_not_found_response_code: int
        def __init__(self, cluster: _Optional[str] = ..., cluster_header: _Optional[str] = ..., auto_host_rewrite: _Optional[_Union[_wrappers_pb2.BoolValue, _Mapping]] = ..., timeout: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., retry_policy: _Optional[_Union[Route.RetryPolicy, _Mapping]] = ..., hash_policy: _Optional[_Iterable[_Union[Route.HashPolicy, _Mapping]]] = ..., cluster_not_found_response_code: _Optional[int] = ...) -> None: ...
    class DirectResponse(_message.Message):
        __slots__ = ("status", "body")
        class Body(_message.Message):
            __slots__ = ("inline_bytes",)
            INLINE_BYTES_FIELD_NUMBER: _ClassVar[int]
            inline_bytes: bytes
            def __init__(self, inline_bytes: _Optional[bytes] = ...) -> None: ...
        STATUS_FIELD_NUMBER: _ClassVar[int]
        BODY_FIELD_NUMBER: _ClassVar[int]
        status: int
        body: Route.DirectResponse.Body
        def __init__(self, status: _Optional[int] = ..., body: _Optional[_Union[Route.DirectResponse.Body, _Mapping]] = ...) -> None: ...
    class HeaderOption(_message.Message):
        __slots__ = ("header", "append_action")
        class Header(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: str
            def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
        HEADER_FIELD_NUMBER: _ClassVar[int]
        APPEND_ACTION_FIELD_NUMBER: _ClassVar[int]
        header: Route.HeaderOption.Header
        append_action: int
        def __init__(self, header: _Optional[_Union[Route.HeaderOption.Header, _Mapping]] = ..., append_action: _Optional[int] = ...) -> None: ...
    MATCH_FIELD_NUMBER: _ClassVar[int]
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    DIRECT_RESPONSE_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_HEADERS_TO_ADD_FIELD_NUMBER: _ClassVar[int]
    match: Route.Match
    route: Route.Action
    direct_response: Route.DirectResponse
    response_headers_to_add: _containers.RepeatedCompositeFieldContainer[Route.HeaderOption]
    def __init__(self, match: _Optional[_Union[Route.Match, _Mapping]] = ..., route: _Optional[_Union[Route.Action, _Mapping]] = ..., direct_response: _Optional[_Union[Route.DirectResponse, _Mapping]] = ..., response_headers_to_add: _Optional[_Iterable[_Union[Route.HeaderOption, _Mapping]]] = ...) -> None: ...

class Listener(_message.Message):
    __slots__ = ("name", "api_listener")
    class Api(_message.Message):
        __slots__ = ("api_listener",)
        API_LISTENER_FIELD_NUMBER: _ClassVar[int]
        api_listener: _any_pb2.Any
        def __init__(self, api_listener: _Optional[_Union[_any_pb2.Any, _Mapping]] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    API_LISTENER_FIELD_NUMBER: _ClassVar[int]
    name: str
    api_listener: Listener.Api
    def __init__(self, name: _Optional[str] = ..., api_listener: _Optional[_Union[Listener.Api, _Mapping]] = ...) -> None: ...

class HttpConnectionManager(_message.Message):
    __slots__ = ("route_config", "http_filters")
    class Filter(_message.Message):
        __slots__ = ("name", "typed_config")
        NAME_FIELD_NUMBER: _ClassVar[int]
        TYPED_CONFIG_FIELD_NUMBER: _ClassVar[int]
        name: str
        typed_config: _any_pb2.Any
        def __init__(self, name: _Optional[str] = ..., typed_config: _Optional[_Union[_any_pb2.Any, _Mapping]] = ...) -> None: ...
    ROUTE_CONFIG_FIELD_NUMBER: _ClassVar[int]
    HTTP_FILTERS_FIELD_NUMBER: _ClassVar[int]
    route_config: RouteConfiguration
    http_filters: _containers.RepeatedCompositeFieldContainer[HttpConnectionManager.Filter]
    def __init__(self, route_config: _Optional[_Union[RouteConfiguration, _Mapping]] = ..., http_filters: _Optional[_Iterable[_Union[HttpConnectionManager.Filter, _Mapping]]] = ...) -> None: ...
