"""The gRPC server: its methods, who may call them, and how errors become status codes."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import anyio
import grpc
from google.protobuf import descriptor_pool, message_factory, text_format
from google.protobuf.message import Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from rollbook.discovery import errors
from rollbook.discovery._support.rpc import grpc_server
from rollbook.discovery._support.telemetry import log

from ..control.budgets import WouldEmpty
from ..outputs.xds import resources as xds
from ..outputs.xds import xds_pb2
from ..wire import SERVICE
from ..wire import discovery_pb2 as pb
from .access import Access, bearer_token
from .admission import Busy, Port
from .ads.node import token_of
from .ads.stream import stream_resources
from .context import Context, caller
from .control_calls import ControlCalls
from .event_calls import send_events
from .hub import Hub
from .read_calls import ReadCalls

MAX_REQUEST_BYTES = 64 * 1024
MAX_STREAMED_BYTES = 4 << 20
"""An xDS client lists every model in each ACK."""

Code = grpc.StatusCode
Method = Callable[[Any, Context], Awaitable[bytes | None]]

_CODES: tuple[tuple[type[errors.RollbookError], grpc.StatusCode], ...] = (
    (errors.InvalidInput, Code.INVALID_ARGUMENT),
    (errors.UnknownWorker, Code.NOT_FOUND),
    (WouldEmpty, Code.FAILED_PRECONDITION),
    (Busy, Code.RESOURCE_EXHAUSTED),
    (errors.NoSpace, Code.RESOURCE_EXHAUSTED),
    (errors.AccessDenied, Code.PERMISSION_DENIED),
    (errors.EtcdError, Code.UNAVAILABLE),
    (errors.Closed, Code.UNAVAILABLE),
    (errors.RollbookError, Code.ABORTED),
)

_HANDLERS = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}
"""By whether the requests and the replies are streams."""


class _Symbols:
    """protobuf's own pool, which doesn't find a method by its full name as `grpcurl describe` asks for it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(descriptor_pool.Default(), name)

    def FindFileContainingSymbol(self, symbol: str) -> Any:
        is_method = symbol.rpartition(".")[0] == SERVICE
        return descriptor_pool.Default().FindFileContainingSymbol(SERVICE if is_method else symbol)


class GrpcApp:
    """`rollbook.v1.Discovery`, xDS, health and reflection. Each call is authorized, admitted, and then run."""

    def __init__(self, hub: Hub, access: Access, port: Port) -> None:
        self.server = grpc_server(
            ("grpc.max_receive_message_length", MAX_STREAMED_BYTES),
            # Frees the place of a subscriber whose host is lost.
            ("grpc.keepalive_time_ms", 30_000),
            # The default hangs up on a client that pings an idle stream more often than every five minutes.
            ("grpc.http2.max_ping_strikes", 0),
            ("grpc.max_allowed_incoming_connections", port.max_connections),
            # So that refused clients don't keep the spare connections from probes.
            *([("grpc.max_connection_idle_ms", 5000)] if port.is_short_of_files else []),
            # The default refuses part of a burst above 1,000 calls, as when subscribers fail over.
            ("grpc.server.max_pending_requests", 100_000),
            ("grpc.server.max_pending_requests_hard_limit", 100_000),
        )
        self._hub, self._access, self._port = hub, access, port
        self._health: Any = health.aio.HealthServicer()
        reads, changes = ReadCalls(hub), ControlCalls(hub)
        reading: dict[str, Method] = {
            "GetSnapshot": reads.get_snapshot,
            "Watch": reads.watch,
            "Announce": reads.announce,
            "Explain": reads.explain,
            "ListModels": reads.list_models,
            "Events": partial(send_events, hub),
        }
        changing: dict[str, Method] = {
            "Taint": changes.taint,
            "SetWeight": changes.set_weight,
            "Cordon": changes.cordon,
            "Uncordon": changes.uncordon,
            "Drain": changes.drain,
            "PruneModels": changes.prune_models,
        }
        handlers = {
            name: self._handler(name, method, name in changing) for name, method in (reading | changing).items()
        }
        self.server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
        ads: Any = grpc.stream_stream_rpc_method_handler(self._stream_resources, xds_pb2.DiscoveryRequest.FromString)
        self.server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(xds.SERVICE, {"StreamAggregatedResources": ads})]
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        symbols: Any = _Symbols()
        reflection.enable_server_reflection(
            [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self.server, symbols
        )

    async def report_health(self) -> None:
        """A stale server is still serving: its view is the best that there is."""
        for status in (health_pb2.HealthCheckResponse.NOT_SERVING, health_pb2.HealthCheckResponse.SERVING):
            for service in ("", SERVICE):
                await self._health.set(service, status)
            await self._hub.synced.until(bool)

    def _handler(self, name: str, method: Method, changes: bool) -> "grpc.RpcMethodHandler[Any, Any]":
        async def handle(request: Message, context: Context) -> bytes | None:
            await self._authorize(name, request, context, changes)
            if isinstance(request, Message) and request.ByteSize() > MAX_REQUEST_BYTES:
                await context.abort(Code.RESOURCE_EXHAUSTED, f"a request may have up to {MAX_REQUEST_BYTES:,} bytes")
            return await self._run(name, method, request, context, changes)

        described = pb.DESCRIPTOR.services_by_name["Discovery"].methods_by_name[name]
        make = _HANDLERS[described.client_streaming, described.server_streaming]
        return make(handle, message_factory.GetMessageClass(described.input_type).FromString)

    async def _stream_resources(self, _: object, context: Context) -> None:
        first = None
        with anyio.move_on_after(self._hub.timing.call_timeout):
            first = await context.read()
        if isinstance(first, xds_pb2.DiscoveryRequest):
            await self._authorize("xDS", first, context, changes=False, token=token_of(first.node))
            await self._run("xDS", partial(stream_resources, self._hub), first, context, changes=False)

    async def _run(self, name: str, method: Method, request: Message, context: Context, changes: bool) -> bytes | None:
        try:
            with self._port.admitted(context.peer()):
                return await method(request, context)
        except errors.RollbookError as error:
            if changes:
                log.warning("%s by %s failed: %r", name, caller(context), str(error))
            details = str(error)[:1000] + ("; to go ahead, set force" if isinstance(error, WouldEmpty) else "")
            await context.abort(next(code for kind, code in _CODES if isinstance(error, kind)), details)
            raise

    async def _authorize(self, name: str, request: Message, context: Context, changes: bool, token: str = "") -> None:
        token = token or bearer_token(dict(context.invocation_metadata()).get("authorization", ""))
        if not self._access.may_read(token):
            await context.abort(Code.UNAUTHENTICATED, "this server needs a valid token")
        if changes:
            if not self._access.may_control(token):
                log.warning("%s by %s refused", name, caller(context))
                why = "changes need the control token" if self._access.control_token else "this server is read-only"
                await context.abort(Code.PERMISSION_DENIED, why)
            asked = text_format.MessageToString(request, as_one_line=True, as_utf8=False)
            log.info("%s by %s: %s", name, caller(context), asked)
