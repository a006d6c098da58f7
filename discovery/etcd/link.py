"""One connection to one etcd member.

A link is never repaired. The first sign that it is dead or slow breaks it and ends every call and stream
on it, so that all its users move together to the next one.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

import anyio
import grpc
from google.protobuf.message import Message

from .._support.resolving import Server
from .._support.rpc import guarded
from ..errors import EtcdError, Unreachable
from . import etcd_pb2 as pb
from . import ops
from .failures import AuthDisabled, Forbidden, LoginNeeded, interpret
from .ops import Span
from .settings import Settings

M = TypeVar("M", bound=Message)

RANGE_TIMEOUT = 30
_LEAST_PAGE_SHARE = 1 / 16


class Token:
    """The login that a connection's links share, since each login costs the server about 100 ms."""

    def __init__(self) -> None:
        self.text: str | None = None  # Empty where no login is needed.
        self.lock = anyio.Lock()


class Link:
    """Calls and streams to one address. Each has a deadline, logs in if need be, and raises only our errors.

    An error that is about the connection breaks the link: `error` and `broken` are set, all that is in flight
    ends with `Unreachable`, and so does every later call. A refusal of one request leaves it working.
    """

    def __init__(self, server: Server, settings: Settings, token: Token) -> None:
        self.server = server
        self.address = str(server)
        self.timing = settings.timing
        self.opened_at = 0.0
        """When it was dialled and logged in, by the event loop's clock."""
        self.error: EtcdError | None = None
        self.broken = anyio.Event()
        self.page_share = 1.0
        """Of the usual size of a scan's pages."""
        self.broke_in_a_scan = False
        self._settings = settings
        self._token = token
        self._channel = server.open_channel(settings.tls())
        self._calls: set[grpc.aio.Call] = set()

    def fail(self, error: EtcdError) -> None:
        if self.error is None:
            self.error = error
            self.broken.set()
            # Closing the channel would leave readers blocked on grpcio 1.80 and 1.81.
            for call in tuple(self._calls):
                call.cancel()

    def size_pages_after(self, last: "Link") -> None:
        """On a slow network, a ping behind a large page comes too late, and would break every link in turn."""
        share = last.page_share / 4 if last.broke_in_a_scan else last.page_share * 2
        self.page_share = min(max(_LEAST_PAGE_SHARE, share), 1)

    async def close(self) -> None:
        self.fail(Unreachable(f"the connection to etcd at {self.address} was closed"))
        await self._channel.close()

    async def reach(self) -> bool:
        """Prove, without logging in, that the member is there and has a quorum. True if it asks for no login."""
        with suppress(LoginNeeded, Forbidden):
            await self._send("KV/Range", pb.Range(key=b"\0"), pb.RangeReply, self.timing.ping_timeout, "")
            return True
        return False

    async def ping(self) -> None:
        """Prove that the member has a quorum and accepts our login."""
        # etcd checks permissions after its quorum read, so a refusal is proof too.
        with suppress(Forbidden):
            await self.revision(b"\0")

    async def revision(self, readable_key: bytes) -> int:
        """The store's current revision, by a linearizable read."""
        request = pb.Range(key=readable_key, count_only=True)
        return (await self.call("KV/Range", request, pb.RangeReply, self.timing.ping_timeout)).header.revision

    async def range(self, span: Span, *, limit: int = 0, revision: int = 0, keys_only: bool = False) -> pb.RangeReply:
        return await self.call("KV/Range", ops.page(span, limit, revision, keys_only), pb.RangeReply, RANGE_TIMEOUT)

    async def txn(self, steps: Iterable[pb.Op], guards: Iterable[pb.Guard] = ()) -> pb.TxnReply:
        """Run all the steps at one revision if all the guards hold, else none."""
        return await self.call("KV/Txn", pb.Txn(guards=guards, ops=steps), pb.TxnReply)

    async def check_writable(self, key: bytes) -> None:
        """Raises `Forbidden` if our roles don't let us write the key. It writes nothing: no revision is below 0."""
        await self.txn([ops.delete(Span(key))], [ops.none_newer(Span(key), -1)])

    async def delete(self, span: Span) -> None:
        await self.call("KV/DeleteRange", pb.Delete(key=span.start, range_end=span.end), pb.Ack)

    async def grant(self, ttl: int) -> pb.LeaseReply:
        return await self.call("Lease/LeaseGrant", pb.Grant(ttl=ttl), pb.LeaseReply)

    async def is_alive(self, lease: int) -> bool:
        return (await self.call("Lease/LeaseTimeToLive", pb.LeaseId(id=lease), pb.LeaseReply)).ttl >= 0

    async def revoke(self, lease: int) -> None:
        await self.call("Lease/LeaseRevoke", pb.LeaseId(id=lease), pb.Ack)

    async def call(self, method: str, request: Message, reply: type[M], timeout: float | None = None) -> M:
        timeout = timeout or self.timing.call_timeout
        token = self._token.text
        if token is not None:
            with suppress(LoginNeeded):
                return await self._send(method, request, reply, timeout, token)
        return await self._send(method, request, reply, timeout, await self._login(refused=token))

    @contextmanager
    def stream(self, method: str, reply: type[M]) -> Iterator["Stream[M]"]:
        """A stream keeps the token that it opened with, so open one just after a successful call."""
        self._check()
        call: grpc.aio.StreamStreamCall[Any, M] = self._channel.stream_stream(
            f"/etcdserverpb.{method}", _serialize, reply.FromString
        )(metadata=_metadata(self._token.text))
        self._calls.add(call)
        try:
            yield Stream(self, call)
        finally:
            self._calls.discard(call)
            call.cancel()

    @contextmanager
    def deadline(self, seconds: float) -> Iterator[None]:
        """Break the link if the block takes longer."""
        with anyio.move_on_after(seconds) as scope:
            yield
        if scope.cancelled_caught:
            raise self.failure(Unreachable(f"etcd at {self.address} did not answer in time"))

    def failure(self, cause: grpc.aio.AioRpcError | EtcdError) -> EtcdError:
        """The error to raise for `cause`. It breaks the link if it is about the connection."""
        if self.error is not None:
            return Unreachable(str(self.error))
        if isinstance(cause, grpc.aio.AioRpcError):
            cause = interpret(self.address, cause.details() or "", cause.code())
        if isinstance(cause, Unreachable):
            self.fail(cause)
        return cause

    def _check(self) -> None:
        if self.error is not None:
            raise Unreachable(str(self.error))

    async def _login(self, refused: str | None) -> str:
        async with self._token.lock:
            if self._token.text == refused:
                given, token = self._settings.credentials(), ""
                if given.username is not None:
                    login = pb.Login(name=given.username, password=given.password)
                    with suppress(AuthDisabled):
                        reply = await self._send(
                            "Auth/Authenticate", login, pb.LoginReply, self.timing.call_timeout, ""
                        )
                        token = reply.token
                self._token.text = token
            return self._token.text or ""

    async def _send(self, method: str, request: Message, reply: type[M], timeout: float, token: str) -> M:
        self._check()
        call: grpc.aio.UnaryUnaryCall[Message, M] = self._channel.unary_unary(
            f"/etcdserverpb.{method}", _serialize, reply.FromString
        )(request, timeout=timeout, metadata=_metadata(token))
        self._calls.add(call)
        try:
            return await guarded(call)
        except (grpc.aio.AioRpcError, Unreachable) as cause:
            raise self.failure(cause) from None
        finally:
            self._calls.discard(call)


class Stream(Generic[M]):
    """A two-way stream that ends with its link. One task may send while another receives."""

    def __init__(self, link: Link, call: "grpc.aio.StreamStreamCall[Any, M]") -> None:
        self._link = link
        self._call = call

    async def send(self, request: Message) -> None:
        # A failed write says little. The next read gives the server's own reason.
        with suppress(grpc.aio.AioRpcError, Unreachable):
            await guarded(self._call.write(request))

    async def receive(self) -> M:
        try:
            reply: Any = await guarded(self._call.read())
        except (grpc.aio.AioRpcError, Unreachable) as cause:
            raise self._link.failure(cause) from None
        if reply is grpc.aio.EOF:
            raise self._link.failure(Unreachable(f"etcd at {self._link.address} ended a stream"))
        return reply  # type: ignore[no-any-return]


def _serialize(message: Message) -> bytes:
    return message.SerializeToString()


def _metadata(token: str | None) -> tuple[tuple[str, str], ...]:
    # Without `hasleader`, a member that lost its quorum keeps streams open and silent.
    return (("hasleader", "true"), ("token", token)) if token else (("hasleader", "true"),)
