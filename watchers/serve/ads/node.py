"""What an xDS client says of itself in its first request."""

import re
from dataclasses import replace
from typing import NamedTuple

from google.protobuf.json_format import MessageToDict

from rollbook.discovery.errors import InvalidInput
from rollbook.discovery.format.frontends import MAX_NAME

from ...fleet.selector import Selector
from ...outputs.options import refuse_preferences
from ...outputs.xds import xds_pb2 as pb
from ...outputs.xds.endpoints import Audience

# The oldest that was tried. Envoy skips fields that it does not know, such as the check of a certificate's name.
_OLDEST_ENVOY = 1, 36


class Node(NamedTuple):
    name: str
    scope: str
    where: Selector
    """Without its role, since a model is ready or not by all of its roles."""
    audience: Audience


class Version(NamedTuple):
    """What a client keeps with each answer, and repeats when it connects again, to this server or another.

    Many clients share a bootstrap, and so a node's id. This gives each an id of its own that survives its server.
    """

    revision: int
    client: str

    def __str__(self) -> str:
        return f"{self.revision}/{self.client}"

    @classmethod
    def of(cls, request: pb.DiscoveryRequest) -> "Version | None":
        parts = re.fullmatch(r"(\d{1,19})/([\w-]{1,64})", request.version_info, re.ASCII)
        return cls(int(parts[1]), parts[2]) if parts else None


def read_node(node: pb.Node) -> Node:
    try:
        metadata = MessageToDict(node.metadata)
    except ValueError as error:
        raise InvalidInput(f"the node's metadata can't be read: {error}") from None
    scope, terms = metadata.get("scope", ""), metadata.get("where", [])
    if not (isinstance(terms, list) and all(isinstance(each, str) for each in (scope, *terms))):
        raise InvalidInput("in the node's metadata, scope must be text, and where a list of conditions")
    refuse_preferences(where := Selector.parse(terms))
    if node.user_agent_name != "envoy":
        audience = Audience("grpc", role=where.role)
    else:
        version = node.user_agent_build_version.version
        if (version.major_number, version.minor_number) < _OLDEST_ENVOY:
            raise InvalidInput("rollbook needs Envoy {}.{} or later".format(*_OLDEST_ENVOY))
        has_engine_ca, has_sessions = (metadata.get(name) is True for name in ("has_engine_ca", "has_sessions"))
        audience = Audience("envoy", has_engine_ca, has_sessions, where.role)
    return Node(node.id[:MAX_NAME], scope, replace(where, role=None), audience)


def token_of(node: pb.Node) -> str:
    return node.metadata.fields["token"].string_value if "token" in node.metadata.fields else ""
