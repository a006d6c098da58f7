"""Watching through `rollbook serve`, for frontends that have no way to etcd."""

import asyncio
import os
import re
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from rollbook.discovery._support.addresses import asks_for_tls, parse_address
from rollbook.discovery._support.latest import Latest
from rollbook.discovery._support.resolving import Server, resolve
from rollbook.discovery._support.rpc import CLOSED_AT_ONCE, Home, guarded, let_cancellations_land
from rollbook.discovery._support.secrets import bearer, pem_from_env, secret_from_env
from rollbook.discovery._support.services import Services, open_services
from rollbook.discovery._support.timing import DEFAULT_TIMING, Timing
from rollbook.discovery.errors import AccessDenied, Closed, InvalidInput, RollbookError, Unreachable
from rollbook.discovery.etcd.settings import Caching
from rollbook.discovery.format.keys import Scope

from ..fleet.selector import Selector
from ..wire import SERVICE
from ..wire import discovery_pb2 as pb
from .disk_cache import cached
from .publisher import Publisher
from .relay_reports import Opener
from .subscription import Subscription

DEFAULT_PORT = 7380

M = TypeVar("M", bound=Message)


class Relay:
    """What `connect_relay` gives. Pass it to `watch`. Watches of one scope and selector share a stream."""

    def __init__(
        self,
        addresses: Sequence[str],
        tls: grpc.ChannelCredentials | None,
        token: str | None,
        timeout: float,
        timing: Timing,
        services: Services,
        caching: Caching | None,
    ) -> None:
        self.addresses = tuple(addresses)
        self.home = Home()
        self._tls, self._metadata = tls, tuple(bearer(token).items())
        self._timeout, self._timing, self._services = timeout, timing, services
        self._caching = caching
        self._closed = False

    def __repr__(self) -> str:
        return f"<Relay {','.join(self.addresses)}>"

    def check(self) -> None:
        self.home.check()
        if self._closed:
            raise Closed("the connection to the relay is closed")

    @asynccontextmanager
    async def open_view(self, scope: Scope, where: Selector) -> AsyncIterator[Publisher]:
        shared = self._services.share(Subscription, self.addresses, self._updates, self._timing, scope, where)
        source = f"relay {sorted(self.addresses)}"
        async with shared as subscription, cached(self._services, subscription, self._caching, source, self._timing):
            await subscription.until_usable(self._timeout)
            yield subscription.view

    async def _updates(
        self, server: Server, request: pb.WatchRequest, openers: Latest[Opener | None]
    ) -> AsyncGenerator[pb.Update, None]:
        """One `Watch` call, on a connection of its own. It ends only by an error."""
        channel = server.open_channel(self._tls)
        announce = channel.stream_stream(f"/{SERVICE}/Announce", pb.Report.SerializeToString, pb.Announced.FromString)
        openers.set(partial(announce, metadata=self._metadata))
        try:
            async with aclosing(self._replies(channel, server, "Watch", request, pb.Update)) as updates:
                async for update in updates:
                    yield update
            raise Unreachable(f"the relay at {server} stopped answering")
        finally:
            openers.set(None)
            await channel.close()

    async def servers(self) -> list[Server]:
        """Each address of each name. A name that doesn't resolve counts only if none does."""
        found, failures = list[Server](), []
        for address in self.addresses:
            try:
                found += await resolve(address, self._timing.ping_timeout)
            except Unreachable as error:
                failures.append(f"the relay at {error}")
        if not found:
            raise Unreachable("; ".join(failures))
        return found

    async def ask(
        self, method: str, request: Message, reply: type[M], server: Server | None = None
    ) -> AsyncGenerator[M, None]:
        """The replies to one call, from this server or else from the first that answers."""
        failures, has_answered = [], False
        for each in [server] if server else await self.servers():
            channel = each.open_channel(self._tls)
            try:
                async with aclosing(self._replies(channel, each, method, request, reply)) as replies:
                    async for message in replies:
                        has_answered = True
                        yield message
                return
            except Unreachable as error:
                if has_answered:
                    raise
                failures.append(str(error))
            finally:
                await channel.close()
        raise Unreachable("; ".join(failures))

    async def _replies(
        self, channel: grpc.aio.Channel, server: Server, method: str, request: Message, reply: type[M]
    ) -> AsyncGenerator[M, None]:
        """Silence counts as a failure."""
        call: grpc.aio.UnaryStreamCall[Any, Any] = channel.unary_stream(
            f"/{SERVICE}/{method}", type(request).SerializeToString, reply.FromString
        )(request, metadata=self._metadata)
        loop, silence = asyncio.get_running_loop(), self._timing.longest_silence
        heard_at = loop.time()
        timer: asyncio.TimerHandle

        def end_if_silent() -> None:
            nonlocal timer
            if (left := heard_at + silence - loop.time()) > 0:
                timer = loop.call_later(left, end_if_silent)
            else:
                call.cancel()

        timer = loop.call_later(silence, end_if_silent)
        try:
            while isinstance(message := await guarded(call.read()), reply):
                heard_at = loop.time()
                yield message
                heard_at = loop.time()  # A reader that was blocked, as by a pager, has not been listening.
        except Unreachable:
            raise Unreachable(f"the relay at {server} stopped answering") from None
        except grpc.aio.AioRpcError as error:
            raise _interpret(str(server), error) from None
        finally:
            timer.cancel()
            call.cancel()


def _interpret(address: str, error: grpc.aio.AioRpcError) -> RollbookError:
    details = error.details() or ""
    if error.code() in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED):
        token = "ROLLBOOK_TOKEN" if error.code() is grpc.StatusCode.UNAUTHENTICATED else "ROLLBOOK_CONTROL_TOKEN"
        return AccessDenied(f"the relay at {address} refused: {details}; check {token}")
    if error.code() is grpc.StatusCode.INVALID_ARGUMENT:
        return InvalidInput(details)
    if error.code() is grpc.StatusCode.UNIMPLEMENTED:
        return Unreachable(f"the relay at {address} lacks this call: it is an older rollbook, or no rollbook")
    if "http1.x server" in details:
        return Unreachable(f"{address} is a plain HTTP server; a relay is the --grpc address of `rollbook serve`")
    if "Connection refused" in details:
        return Unreachable(f"the relay at {address} refused the connection")
    if "wrong_version_number" in details.lower():
        return Unreachable(f"the relay at {address} does not speak TLS")
    if re.search(CLOSED_AT_ONCE, details, re.IGNORECASE):
        advice = "if it uses TLS, check ROLLBOOK_TLS_CA and the client certificate"
        return Unreachable(f"the relay at {address} closed the connection at once; {advice}")
    return Unreachable(f"the relay at {address} failed: {details}")


def relay_addresses(given: str | None) -> list[str]:
    return list(dict.fromkeys(parse_address(each, DEFAULT_PORT) for each in listed_relays(given)))


def listed_relays(given: str | None) -> list[str]:
    return (given or os.environ.get("ROLLBOOK_RELAY", "")).replace(",", " ").split() or ["localhost"]


@asynccontextmanager
async def connect_relay(
    addresses: str | None = None,
    *,
    token: str | None = None,
    timeout: float = 120,
    cache_dir: str | Path | None = None,
    timing: Timing = DEFAULT_TIMING,
) -> AsyncIterator[Relay]:
    """Use one or several `rollbook serve` addresses, separated by commas, in place of etcd.

    The defaults are `ROLLBOOK_RELAY` and `ROLLBOOK_TOKEN`. Each `watch` waits up to `timeout` for a relay.
    """
    ca, key, cert = (pem_from_env(f"ROLLBOOK_TLS_{name}") for name in ("CA", "KEY", "CERT"))
    if (key is None) != (cert is None):
        raise InvalidInput("ROLLBOOK_TLS_CERT and ROLLBOOK_TLS_KEY go together; only one of them is set")
    secure = ca or cert or any(map(asks_for_tls, listed_relays(addresses)))
    tls = grpc.ssl_channel_credentials(ca, key, cert) if secure else None
    parsed = relay_addresses(addresses)
    caching = Caching.resolve(cache_dir)
    async with open_services() as services:
        relay = Relay(parsed, tls, token or secret_from_env("ROLLBOOK_TOKEN"), timeout, timing, services, caching)
        try:
            yield relay
        finally:
            relay._closed = True
            await let_cancellations_land()
