"""What Envoy and gRPC start from. It says where secrets are, and never holds one."""

from collections.abc import Sequence
from string import Template
from typing import Any, NamedTuple

from ..http_workers import is_ip
from . import envoy
from .proxyless import MANAGER
from .resources import ENVOY, ROUTER

Json = dict[str, Any]

MAX_BODY_BYTES = 64 << 20
TOKEN_PLACEHOLDER = "${ROLLBOOK_TOKEN}"
_RELAY = "rollbook"
_FILTERS = f"{ENVOY}extensions.filters.http"
_FOREVER = {"ads": {}, "resource_api_version": "V3", "initial_fetch_timeout": "0s"}
"""Envoy opens its port only once it has the fleet. By default it would go on without one after 15 s."""

_SCRIPT = r"""
local function text_of(request)
  local body = request:body()
  return body and body:getBytes(0, body:length()) or ""
end

local function model_in_form(text)
  local _, start = text:find('form-data; name="model"\r\n', 1, true)
  start = start or select(2, text:find('form-data; name=model\r\n', 1, true))
  return start and text:sub(start - 1, start + 2000):match("\r\n\r\n(.-)\r\n")
end

-- Envoy's parser refuses some JSON that engines take, such as half an emoji, or a seed above 2^63.
local function only_model_in(text)
  local found
  for name in text:gmatch('"model"%s*:%s*"([^"]*)"') do
    if found and name ~= found then return nil end
    found = name
  end
  return found
end

function envoy_on_request(request)
  local parsed = request:streamInfo():dynamicMetadata():get("rollbook") or {}
  local model = parsed.model
  local headers = request:headers()
  headers:remove("$CLUSTER_HEADER")
  if headers:get(":method") == "GET" then
    model = (headers:get(":path") or ""):match("^/v1/models/([^?]+)") or model
  elseif (headers:get("content-type") or ""):lower():find("^multipart/") then
    model = model_in_form(text_of(request))
  elseif parsed.refused then
    model = only_model_in(text_of(request))
  end
  headers = request:headers()  -- Waiting for the body has made the first one void.
  local session = headers:get("$OWN_SESSION_HEADER") or ""
  if session ~= "" then
    headers:replace("$SESSION_HEADER", session)
  end
  if model and model ~= "" then
    local key = model:gsub("[^%w_-]", function(byte) return ("~%02x"):format(byte:byte()) end)
    headers:add("$CLUSTER_HEADER", (session == "" and "$BY_LOAD" or "$BY_SESSION") .. key)
  end
end
"""


class Tls(NamedTuple):
    """Where the client finds each, as Envoy's `DataSource` says it."""

    ca: Json | None
    cert: Json | None
    key: Json | None


def envoy_bootstrap(
    relays: Sequence[str],
    tls: Tls | None,
    node: Json,
    listen: str,
    session_header: str,
    engine_ca: str | None,
    admin: str | None,
) -> Json:
    """The listener is static: Envoy would end the streams of one that xDS replaced, and users can add to this one."""
    ads = {
        "envoy_grpc": {
            "cluster_name": _RELAY,
            "retry_policy": {"retry_back_off": {"base_interval": "0.25s", "max_interval": "1s"}},
        },
    }
    trusted = [{"name": envoy.ENGINE_CA, "validation_context": {"trusted_ca": {"filename": engine_ca}}}]
    wishes = {"has_engine_ca": bool(engine_ca), "has_sessions": bool(session_header)}
    return {
        "node": {"id": "envoy", "cluster": "rollbook", "metadata": node | wishes},
        **({"admin": {"address": _address(admin)}} if admin else {}),
        "dynamic_resources": {
            "ads_config": {
                "api_type": "GRPC",
                "transport_api_version": "V3",
                "set_node_on_first_message_only": True,
                "grpc_services": [ads],
            },
            "cds_config": _FOREVER,
        },
        "static_resources": {
            "listeners": [_listener(listen, session_header)],
            "clusters": [_relay_cluster(relays, tls)],
            "secrets": trusted if engine_ca else [],
        },
    }


def grpc_bootstrap(relays: Sequence[str], tls: Tls | None, node: Json, has_token: bool) -> Json:
    """gRPC's xDS client can send no header of ours, so its token goes into its node."""
    names = "ca_certificate_file", "certificate_file", "private_key_file"
    files = {name: source["filename"] for name, source in zip(names, tls or (), strict=False) if source}
    credentials = {"type": "tls", "config": files} if tls else {"type": "insecure"}
    return {
        "node": {"id": "grpc", "metadata": node | ({"token": TOKEN_PLACEHOLDER} if has_token else {})},
        "xds_servers": [
            {"server_uri": f"dns:///{each}", "channel_creds": [credentials], "server_features": ["xds_v3"]}
            for each in relays
        ],
    }


def _address(address: str) -> Json:
    host, _, port = address.rpartition(":")
    return {"socket_address": {"address": host.strip("[]"), "port_value": int(port)}}


def _typed(name: str, type_url: str, **fields: object) -> Json:
    return {"name": name, "typed_config": {"@type": type_url, **fields}}


def _relay_cluster(relays: Sequence[str], tls: Tls | None) -> Json:
    hosts = {each: each.rpartition(":")[0] for each in relays}
    endpoints = [
        {
            "endpoint": {"address": _address(relay)},
            "metadata": {"filter_metadata": {"envoy.transport_socket_match": {"host": host}}},
        }
        for relay, host in hosts.items()
    ]
    # A frozen server is left well within a lease's time, so that drains never lose sight of this Envoy.
    http2 = {"http2_protocol_options": {"connection_keepalive": {"interval": "2s", "timeout": "4s"}}}
    # `initial_metadata` would take the token only as it stands.
    token = {"append": {"header": {"key": "authorization", "value": "Bearer %ENVIRONMENT(ROLLBOOK_TOKEN)%"}}}
    filters = [
        _typed("token", f"{_FILTERS}.header_mutation.v3.HeaderMutation", mutations={"request_mutations": [token]}),
        _typed("codec", f"{_FILTERS}.upstream_codec.v3.UpstreamCodec"),
    ]
    options = {"explicit_http_config": http2, "http_filters": filters}
    return {
        "name": _RELAY,
        "type": "STATIC" if all(map(is_ip, hosts.values())) else "STRICT_DNS",
        "dns_lookup_family": "V4_PREFERRED",
        "connect_timeout": "2s",
        "load_assignment": {"cluster_name": _RELAY, "endpoints": [{"lb_endpoints": endpoints}]},
        "typed_extension_protocol_options": {
            envoy.HTTP_OPTIONS: {"@type": f"type.googleapis.com/{envoy.HTTP_OPTIONS}", **options}
        },
        "transport_socket_matches": [
            {"name": host, "match": {"host": host}, "transport_socket": _relay_tls(host, tls)}
            for host in dict.fromkeys(hosts.values())
            if tls
        ],
    }


def _relay_tls(host: str, tls: Tls) -> Json:
    name = {"san_type": "IP_ADDRESS" if is_ip(host) else "DNS", "matcher": {"exact": host.strip("[]")}}
    common = {
        "alpn_protocols": ["h2"],
        "tls_certificates": [{"certificate_chain": tls.cert, "private_key": tls.key}] if tls.cert else [],
        "validation_context": {
            "trusted_ca": tls.ca or {"filename": "/etc/ssl/certs/ca-certificates.crt"},
            "match_typed_subject_alt_names": [name],
        },
    }
    return _typed("tls", envoy.TLS_CONTEXT, sni="" if is_ip(host) else host, common_tls_context=common)


def _listener(listen: str, session_header: str) -> Json:
    manager = _typed(
        "gateway",
        MANAGER,
        stat_prefix="rollbook",
        rds={"route_config_name": envoy.ROUTE_TABLE, "config_source": _FOREVER},
        normalize_path=True,
        merge_slashes=True,
        path_with_escaped_slashes_action="REJECT_REQUEST",
        use_remote_address=True,  # Or a client's own `x-envoy-*` headers could set retries and time-outs.
        request_headers_timeout="60s",
        stream_idle_timeout="0s",  # An answer that is not streamed is silent until it is whole.
        http2_protocol_options={"initial_stream_window_size": MAX_BODY_BYTES},
        local_reply_config={"mappers": _errors()},
        http_filters=_filters(session_header),
    )
    return {
        "name": "gateway",
        "address": _address(listen),
        "enable_reuse_port": False,  # Or a second Envoy would share the port silently.
        "per_connection_buffer_limit_bytes": MAX_BODY_BYTES,
        "filter_chains": [{"filters": [manager]}],
    }


def _filters(session_header: str) -> list[Json]:
    names = {name: getattr(envoy, name) for name in ("CLUSTER_HEADER", "SESSION_HEADER", "BY_LOAD", "BY_SESSION")}
    script = Template(_SCRIPT).substitute(names, OWN_SESSION_HEADER=session_header)
    model = {"metadata_namespace": "rollbook", "key": "model", "type": "STRING"}
    refused = {"metadata_namespace": "rollbook", "key": "refused", "value": True}
    rules = {
        "rules": [{"selectors": [{"key": "model"}], "on_present": model, "on_error": refused}],
        # Clients add a charset, and `curl -d` calls JSON a form.
        "allow_content_types_regex": {"regex": ".*"},
        "allow_empty_content_type": True,
    }
    return [
        _typed("read-model", f"{_FILTERS}.json_to_metadata.v3.JsonToMetadata", request_rules=rules),
        _typed("name-cluster", f"{_FILTERS}.lua.v3.Lua", default_source_code={"inline_string": script}),
        _typed("router", ROUTER, suppress_envoy_headers=True),
    ]


def _errors() -> list[Json]:
    """Envoy's own answers, in the form that OpenAI's clients read."""

    def flagged(*flags: str) -> Json:
        return {"response_flag_filter": {"flags": flags}}

    too_large = {"status_code_filter": {"comparison": {"value": {"default_value": 413, "runtime_key": "too_large"}}}}
    answers = (
        (flagged("NC"), envoy.error("model_not_found", "no worker has this model; see /v1/models")),
        (flagged("UH"), envoy.error("model_not_ready", "no worker can take this model now", "server_error")),
        (
            flagged("UF", "UC", "UR", "URX"),
            envoy.error("worker_lost", "its connection failed", "server_error"),
        ),
        (too_large, envoy.error("request_too_large", f"a body may have up to {MAX_BODY_BYTES >> 20} MiB")),
    )
    return [{"filter": which, "body_format_override": {"json_format": body}} for which, body in answers]
