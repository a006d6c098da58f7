"""The gRPC streams between ranks. Each runs from a member to its channel's leader."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
import grpc

from rollbook.discovery._support.rpc import grpc_server, guarded, open_channel, serving_grpc
from rollbook.discovery.errors import Unreachable

from .channel import MAX_PAYLOAD_BYTES
from .identity import SERVER_NAME, Identity, vouches_for
from .peers import WELCOME, Peer, Peers

_SERVICE = "rollbook.ranks.v1.Ranks"
_CONNECT_TIMEOUT = 10.0
# A dead process closes its sockets. These pings find a lost host or a frozen process, without etcd.
_KEEPALIVE = (
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
)

Contact = Mapping[str, str]


@asynccontextmanager
async def listen(
    address: str, identity: Identity, peers: Peers, contact_of: Callable[[int], Contact]
) -> AsyncIterator[str]:
    async def connect(_: object, context: Any) -> None:
        said = dict(context.invocation_metadata())
        rank = int(said["rank"]) if said.get("rank", "").isdecimal() else -1
        if not vouches_for(contact_of(rank), said.get("token", "")):
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, "not a member of this group")
        peer = peers.get(said.get("channel-bin", b"").decode(), rank)
        if peer.attached:
            await context.abort(grpc.StatusCode.ALREADY_EXISTS, "this rank has connected before")
        await peer.carry(context, greeting=WELCOME)

    server = grpc_server(("grpc.max_receive_message_length", MAX_PAYLOAD_BYTES + 1), *_KEEPALIVE)
    handlers: dict[str, Any] = {"Connect": grpc.stream_stream_rpc_method_handler(connect)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE, handlers)])
    async with serving_grpc(server, address, identity.server_credentials) as bound:
        yield bound


async def call(contact: Contact, identity: Identity, rank: int, channel_name: str, leader: Peer) -> bool:
    """Carry the stream until it ends. False if the leader didn't take it."""
    credentials = grpc.ssl_channel_credentials(contact["certificate"].encode())
    channel = open_channel(contact["address"], credentials, ("grpc.ssl_target_name_override", SERVER_NAME), *_KEEPALIVE)
    metadata = ("rank", str(rank)), ("token", identity.token), ("channel-bin", channel_name.encode())
    connect: Any = channel.stream_stream(f"/{_SERVICE}/Connect")
    stream = connect(metadata=metadata)
    try:
        first = None
        with anyio.move_on_after(_CONNECT_TIMEOUT), suppress(grpc.aio.AioRpcError, Unreachable):
            first = await guarded(stream.read())
        if first == WELCOME:
            await leader.carry(stream)
        return first == WELCOME
    finally:
        stream.cancel()
        await channel.close()
