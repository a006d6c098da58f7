"""Watching through `rollbook serve`, for frontends that have no way to etcd."""

import itertools
import os
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, field
from typing import Any

import anyio
import grpc
from msgspec.structs import replace

from rollbook.discovery._support.addresses import parse_address
from rollbook.discovery._support.backoff import Backoff
from rollbook.discovery._support.rpc import Home, guarded, let_cancellations_land, open_channel
from rollbook.discovery._support.secrets import bearer, pem_from_env, secret_from_env
from rollbook.discovery._support.services import Services, open_services
from rollbook.discovery.errors import AccessDenied, Closed, InvalidInput, RollbookError, Unreachable
from rollbook.discovery.format.keys import Scope

from ..fleet.selector import Selector
from ..wire import SERVICE
from ..wire import discovery_pb2 as pb
from ..wire.messages import selector_message
from ..wire.updates import read_entries
from . import wipe_grace
from .publisher import Publisher

DEFAULT_PORT = 7380
# The server speaks at least every 1.5 s.
_LONGEST_SILENCE = 4.0


@dataclass(eq=False)
class Relay:
    """What `connect_relay` gives. Pass it to `watch`."""

    addresses: tuple[str, ...]
    timeout: float
    services: Services
    tls: grpc.ChannelCredentials | None = field(repr=False)
    metadata: tuple[tuple[str, str], ...] = field(repr=False)
    home: Home = field(default_factory=Home, repr=False)
    closed: bool = False

    def check(self) -> None:
        self.home.check()
        if self.closed:
            raise Closed("the connection to the relay is closed")

    @asynccontextmanager
    async def view(self, scope: Scope, where: Selector) -> AsyncIterator[Publisher]:
        async with self.services.share(_Subscription, self, scope, where) as subscription:
            await subscription.view.until_synced(self.timeout)
            yield subscription.view


class _Subscription:
    def __init__(self, relay: Relay, scope: Scope, where: Selector) -> None:
        self.view = Publisher()
        self._relay = relay
        self._narrows = where.narrows
        self._request = pb.WatchRequest(scope=".".join(scope), selector=selector_message(where), heartbeats=True)
        self._unseen: set[str] | None = None  # While a snapshot arrives: what it has not named yet.
        self._held: set[str] = set()
        self._held_until = 0.0

    async def run(self) -> None:
        with closing(self.view):
            await self._follow_each_in_turn()

    async def _follow_each_in_turn(self) -> None:
        backoff = Backoff()
        for address in itertools.cycle(random.sample(self._relay.addresses, len(self._relay.addresses))):
            try:
                await self._follow(address, backoff)
            except grpc.aio.AioRpcError as error:
                self.view.interrupt(_interpret(address, error))
            except RollbookError as error:
                self.view.interrupt(error)
            await backoff.pause()

    async def _follow(self, address: str, backoff: Backoff) -> None:
        self._unseen = None
        channel = open_channel(address, self._relay.tls)
        call: grpc.aio.UnaryStreamCall[Any, Any] = channel.unary_stream(
            f"/{SERVICE}/Watch", pb.WatchRequest.SerializeToString, pb.Update.FromString
        )(self._request, metadata=self._relay.metadata)
        try:
            with anyio.move_on_after(_LONGEST_SILENCE) as silence:
                while (update := await guarded(call.read())) is not grpc.aio.EOF:
                    silence.deadline = anyio.current_time() + _LONGEST_SILENCE
                    assert isinstance(update, pb.Update)
                    if update.status == pb.LIVE:
                        backoff.reset()
                    elif self.view.synced and len(self._relay.addresses) > 1:
                        raise Unreachable(f"the relay at {address} is stale: {update.error}")
                    self._apply(update)
            raise Unreachable(f"the relay at {address} stopped answering")
        finally:
            call.cancel()
            await channel.close()

    def _apply(self, update: pb.Update) -> None:
        current = self.view.current
        entries = read_entries(update)
        self._held.difference_update(entries)
        if update.snapshot:
            if self._unseen is None:
                self._unseen = {*current.workers, *current.excluded, *current.groups}
            self._unseen.difference_update(entries)
        self.view.stage(entries)
        if update.more:
            return
        if self._unseen is not None:
            self._drop_or_hold(self._unseen, update.revision)
            self._unseen = None
        elif self._held and anyio.current_time() > self._held_until:
            self.view.stage(dict.fromkeys(self._held))
            self._held.clear()
        self.view.upstream.confirmed_at = time.time() - update.confirmed_seconds_ago
        self.view.publish(update.revision, "live" if update.status == pb.LIVE else "stale", update.error)

    def _drop_or_hold(self, unseen: set[str], revision: int) -> None:
        """A relay that started after etcd was wiped never knew the workers, so it can't hold them for us."""
        known = self.view.current.workers
        missing = {name for name in unseen if name in known}
        # Under a selector, most may be missing only because they stopped matching.
        lost = wipe_grace.looks_wiped(len(missing), len(known)) and (
            not self._narrows or revision < self.view.current.revision
        )
        held = missing if lost else missing & self._held
        self._held, self._held_until = held, wipe_grace.hold_deadline(self._held_until, self._held, held)
        self.view.stage(
            {name: replace(known[name], unconfirmed=True) if name in self._held else None for name in unseen}
        )


def _interpret(address: str, error: grpc.aio.AioRpcError) -> RollbookError:
    details = error.details() or ""
    if error.code() in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED):
        return AccessDenied(f"the relay at {address} refused: {details}; check ROLLBOOK_TOKEN")
    if error.code() is grpc.StatusCode.INVALID_ARGUMENT:
        return InvalidInput(details)
    if "http1.x server" in details:
        return Unreachable(f"{address} is a plain HTTP server; a relay is the --grpc address of `rollbook serve`")
    if "Connection refused" in details:
        return Unreachable(f"the relay at {address} refused the connection")
    return Unreachable(f"the relay at {address} failed: {details}")


@asynccontextmanager
async def connect_relay(
    addresses: str | None = None, *, token: str | None = None, timeout: float = 120
) -> AsyncIterator[Relay]:
    """Use one or several `rollbook serve` addresses, separated by commas, in place of etcd.

    The defaults are `ROLLBOOK_RELAY` and `ROLLBOOK_TOKEN`. Each `watch` waits up to `timeout` for a relay.
    """
    listed = (addresses or os.environ.get("ROLLBOOK_RELAY", "")).replace(",", " ").split() or ["localhost"]
    ca, key, cert = (pem_from_env(f"ROLLBOOK_TLS_{name}") for name in ("CA", "KEY", "CERT"))
    if (key is None) != (cert is None):
        raise InvalidInput("ROLLBOOK_TLS_CERT and ROLLBOOK_TLS_KEY go together; only one of them is set")
    secure = ca or cert or any(each.startswith("https://") for each in listed)
    metadata = tuple(bearer(token or secret_from_env("ROLLBOOK_TOKEN")).items())
    async with open_services() as services:
        relay = Relay(
            tuple(parse_address(each, DEFAULT_PORT) for each in listed),
            timeout,
            services,
            grpc.ssl_channel_credentials(ca, key, cert) if secure else None,
            metadata,
        )
        try:
            yield relay
        finally:
            relay.closed = True
            await let_cancellations_land()
