"""The clusters and routes that make Envoy an OpenAI-compatible gateway."""

from collections.abc import Iterable
from typing import Any

import msgspec
from google.protobuf.struct_pb2 import Struct, Value

from ..routes import ENGINE_CONTROLS
from . import xds_pb2 as pb
from .resources import CLUSTERS, ENVOY, ROUTES, eds_cluster, packed, resource

# What the routes and clusters share with the bootstrap. Those of an earlier release are still in use, so keep them.
ROUTE_TABLE, ENGINE_CA = "rollbook", "engine-ca"
CLUSTER_HEADER, SESSION_HEADER = "x-rollbook-cluster", "x-rollbook-session"
BY_LOAD, BY_SESSION = "model/", "session/"

HTTP_OPTIONS = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions"
TLS_CONTEXT = f"{ENVOY}extensions.transport_sockets.tls.v3.UpstreamTlsContext"
WANTS_TLS = Struct(fields={"tls": Value(bool_value=True)})

_LEAST_REQUEST, _MAGLEV, _TLS_1_3, _NOT_FOUND, _OVERWRITE = 1, 5, 4, 1, 2
_UNLIMITED = {"value": 2**31 - 1}
# A prime. Envoy fills the table anew at each change, and its default of 65,537 takes four times as long.
_SESSION_SLOTS = 16_411
# Each segment is plain, so no engine can read the path as another than Envoy does.
_ENGINE_PATH = r"/v1(/[\w-][\w.-]*)+/?"


def clusters(key: str, has_engine_ca: bool, has_sessions: bool) -> bytes:
    """Two, on the same endpoints: only one that doesn't hash can go by load, and keep the splits exact meanwhile."""
    by_load, by_session = (_cluster(prefix + key, key, has_engine_ca) for prefix in (BY_LOAD, BY_SESSION))
    by_load.lb_policy, by_session.lb_policy = _LEAST_REQUEST, _MAGLEV
    by_session.maglev_lb_config.table_size.value = _SESSION_SLOTS
    by_session.common_lb_config.consistent_hashing_lb_config.hash_balance_factor.value = 150
    return resource(CLUSTERS, by_load) + (resource(CLUSTERS, by_session) if has_sessions else b"")


def _cluster(name: str, key: str, has_engine_ca: bool) -> pb.Cluster:
    # Engines close kept connections without saying so, and a POST that is sent just then can't be retried.
    http = pb.HttpProtocolOptions(
        common_http_protocol_options={"max_requests_per_connection": {"value": 1}},
        explicit_http_config={"http_protocol_options": {}},
    )
    limits = dict.fromkeys(("max_connections", "max_pending_requests", "max_requests", "max_retries"), _UNLIMITED)
    # Streams have no time-out, so this is what ends one whose host is lost.
    keepalive = {"keepalive_time": {"value": 15}, "keepalive_interval": {"value": 5}, "keepalive_probes": {"value": 3}}
    cluster = pb.Cluster(
        connect_timeout={"seconds": 2},
        circuit_breakers={"thresholds": [limits]},
        common_lb_config={"healthy_panic_threshold": {}, "locality_weighted_lb_config": {}, "update_merge_window": {}},
        upstream_connection_options={"tcp_keepalive": keepalive},
        typed_extension_protocol_options={HTTP_OPTIONS: packed(f"type.googleapis.com/{HTTP_OPTIONS}", http)},
        transport_socket_matches=[_tls()] if has_engine_ca else [],
    )
    cluster.MergeFrom(eds_cluster(name, key))
    return cluster


def _tls() -> pb.Cluster.SocketMatch:
    common = {
        "tls_params": {"tls_maximum_protocol_version": _TLS_1_3},
        "validation_context_sds_secret_config": {"name": ENGINE_CA},
    }
    context = pb.UpstreamTlsContext(common_tls_context=common, auto_host_sni=True, auto_sni_san_validation=True)
    socket = pb.Extension(name="tls", typed_config=packed(TLS_CONTEXT, context))
    return pb.Cluster.SocketMatch(name="tls", match=WANTS_TLS, transport_socket=socket)


def routes(models: Iterable[str]) -> bytes:
    """The bootstrap's script names a request's cluster, so only the list of models differs between fleets."""
    listed = [{"id": name, "object": "model", "created": 0, "owned_by": "rollbook"} for name in sorted(models)]
    no_route = error("not_found", "this gateway has no such route")
    table = [
        listing := _answer("/v1/models/?", 200, {"object": "list", "data": listed}),
        _answer(ENGINE_CONTROLS, 404, no_route),
        _forward(),
        _answer(_ENGINE_PATH, 400, error("model_required", "the body must be JSON or a form, and name a model")),
        _answer(".*", 404, no_route),
    ]
    configuration = pb.RouteConfiguration(
        name=ROUTE_TABLE,
        virtual_hosts=[{"name": "all", "domains": ["*"], "routes": table}],
        request_headers_to_remove=[CLUSTER_HEADER],  # Envoy hashes the session's only after this.
        max_direct_response_body_size_bytes={"value": 4096 + listing.ByteSize()},
    )
    return resource(ROUTES, configuration)


def error(code: str, message: str, kind: str = "invalid_request_error") -> dict[str, Any]:
    """As OpenAI's API gives one."""
    return {"error": {"message": message, "type": kind, "code": code}}


def _forward() -> pb.Route:
    elsewhere = packed(f"{ENVOY}extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate")
    action = pb.Route.Action(
        cluster_header=CLUSTER_HEADER,
        cluster_not_found_response_code=_NOT_FOUND,
        auto_host_rewrite={"value": True},
        timeout={},  # The default cuts a stream after 15 s.
        hash_policy=[{"header": {"header_name": SESSION_HEADER}}],
        retry_policy={
            "retry_on": "connect-failure,reset-before-request",  # Only what no engine has seen.
            "num_retries": {"value": 5},
            "retry_host_predicate": [{"name": "elsewhere", "typed_config": elsewhere}],
            "host_selection_retry_max_attempts": 1000,  # The worker that refused may have nearly all the weight.
        },
    )
    has_model = pb.Route.HeaderMatcher(name=CLUSTER_HEADER, present_match=True)
    return pb.Route(match={"safe_regex": {"regex": _ENGINE_PATH}, "headers": [has_model]}, route=action)


def _answer(path: str, status: int, document: object) -> pb.Route:
    as_json = {"header": {"key": "content-type", "value": "application/json"}, "append_action": _OVERWRITE}
    return pb.Route(
        match={"safe_regex": {"regex": path}},
        direct_response={"status": status, "body": {"inline_bytes": msgspec.json.encode(document)}},
        response_headers_to_add=[as_json],
    )
