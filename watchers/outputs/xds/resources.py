"""What Envoy's and gRPC's resources have in common: their types, their packing, and a model's name in them."""

from google.protobuf.any_pb2 import Any
from google.protobuf.message import Message

from ..routes import spelled_name
from . import xds_pb2 as pb

SERVICE = "envoy.service.discovery.v3.AggregatedDiscoveryService"
ENVOY = "type.googleapis.com/envoy."
LISTENERS = f"{ENVOY}config.listener.v3.Listener"
CLUSTERS = f"{ENVOY}config.cluster.v3.Cluster"
ENDPOINTS = f"{ENVOY}config.endpoint.v3.ClusterLoadAssignment"
ROUTES = f"{ENVOY}config.route.v3.RouteConfiguration"
ROUTER = f"{ENVOY}extensions.filters.http.router.v3.Router"

_EDS, _V3 = 3, 2


def packed(type_url: str, message: Message | None = None) -> Any:
    return Any(type_url=type_url, value=message.SerializeToString(deterministic=True) if message else b"")


def resource(type_url: str, message: Message) -> bytes:
    """As part of a response. Protobuf messages merge when their bytes are joined, so each is encoded only once."""
    return pb.DiscoveryResponse(resources=[packed(type_url, message)]).SerializeToString()


def key_of(model: str) -> str:
    """The name of a model's endpoints. It is safe in a header and a statistic, and Envoy's script makes the same."""
    return spelled_name(model)


def eds_cluster(name: str, key: str) -> pb.Cluster:
    """It never gives up waiting for its endpoints, since it would then go on with none."""
    source = pb.Cluster.Source(ads={}, initial_fetch_timeout={}, resource_api_version=_V3)
    return pb.Cluster(name=name, type=_EDS, eds_cluster_config={"eds_config": source, "service_name": key})
