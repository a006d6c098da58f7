"""A gRPC call's context, and who has made the call."""

from typing import Any
from urllib.parse import unquote

Context = Any  # grpc.aio's servicer context. Writing bytes to it sends them as they are.


def host_of(context: Context) -> str:
    """A peer is such as `ipv4:10.0.0.7:51234`."""
    return unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")


def caller(context: Context) -> str:
    names = context.auth_context().get("x509_common_name")
    return f"{names[0].decode(errors='replace')!r} at {context.peer()}" if names else str(context.peer())
