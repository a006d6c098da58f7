"""The listener and the cluster behind `xds:///MODEL`. They follow from the name, so a model may come later."""

from . import xds_pb2 as pb
from .resources import CLUSTERS, ENVOY, LISTENERS, ROUTER, eds_cluster, key_of, packed, resource

MANAGER = f"{ENVOY}extensions.filters.network.http_connection_manager.v3.HttpConnectionManager"


def listener(model: str) -> bytes:
    route = pb.Route(match={"prefix": ""}, route={"cluster": key_of(model)})
    manager = pb.HttpConnectionManager(
        route_config={"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": [route]}]},
        http_filters=[{"name": "router", "typed_config": packed(ROUTER)}],
    )
    return resource(LISTENERS, pb.Listener(name=model, api_listener={"api_listener": packed(MANAGER, manager)}))


def cluster(key: str) -> bytes:
    return resource(CLUSTERS, eds_cluster(key, key))
