"""One xDS client's stream, from its first request to its end."""

import asyncio
from collections.abc import Set

import anyio
from msgspec.structs import replace

from rollbook.discovery._support.latest import Latest
from rollbook.discovery._support.tasks import background
from rollbook.discovery.errors import Unreachable
from rollbook.discovery.format.frontends import Frontend
from rollbook.discovery.format.keys import format_scope

from ...outputs.xds import xds_pb2 as pb
from ..context import Context, host_of
from ..feed import Feed
from ..hub import Hub
from .exchange import AdsExchange
from .gateway import Gateway
from .node import Version, read_node

_LONGEST_COMPLAINT = 1000


async def stream_resources(hub: Hub, first: pb.DiscoveryRequest, context: Context) -> None:
    node, had = read_node(first.node), Version.of(first)
    async with hub.feed(node.scope, node.where) as feed:
        if had:
            _insist_on_live(feed)
        me = Frontend(
            id=had.client if had else hub.clients.new_id(),
            kind=node.audience.kind,
            host=host_of(context),
            name=node.name,
            scope=format_scope(feed.view.scope),
        )
        async with hub.services.share(Gateway, hub, feed, node.audience) as gateway:
            await _Stream(hub, feed, gateway, me, context).run(first)


def _insist_on_live(feed: Feed) -> None:
    """A client keeps what it has when its stream fails, and tries its other servers."""
    if (snapshot := feed.view.current).status != "live":
        raise Unreachable(f"this server's view is stale, so keep yours: {snapshot.error}")


class _Stream:
    """The client is listed as a frontend before it gets anything. It never gets less than it had for an outage."""

    def __init__(self, hub: Hub, feed: Feed, gateway: Gateway, me: Frontend, context: Context) -> None:
        self._hub, self._feed, self._gateway, self._me, self._context = hub, feed, gateway, me, context
        self._exchange = AdsExchange(gateway.table)
        self._news = Latest(None)
        self._had: int | None = None
        """The newest revision in what it brought along."""
        self._has_begun = False

    async def run(self, request: pb.DiscoveryRequest) -> None:
        self._hear(request)
        with self._hub.clients.streaming(self._me, lambda: self._has_begun or self._had is not None) as self._report:
            with self._gateway.listening(self._note):
                async with background() as tasks:
                    tasks.start_soon(self._send)
                    while isinstance(request := await self._context.read(), pb.DiscoveryRequest):
                        self._hear(request)

    def _note(self, changed: Set[str]) -> None:
        self._exchange.note(changed)
        self._news.set(None)

    def _hear(self, request: pb.DiscoveryRequest) -> None:
        if not self._has_begun and (version := Version.of(request)):
            self._had = max(self._had or 0, version.revision)
        if complaint := self._exchange.hear(request):
            kind = request.type_url.rpartition(".")[2]
            message = f"{self._me} refused its {kind}: {complaint[:_LONGEST_COMPLAINT]}"
            self._hub.history.sound("xds_rejected", self._me.id, message)
        self._news.set(None)

    async def _send(self) -> None:
        hub, gateway, loop = self._hub, self._gateway, asyncio.get_running_loop()
        # A drain that began too early to see this client has its cordon in the view after this.
        if self._feed.view.current.status == "live" and await hub.clients.flush():
            await hub.mirror.prove_current(0)
        await gateway.has_published.until(bool)
        if self._had is not None:
            await self._until_nothing_would_be_lost()
        called, news = self._feed.view.upstream.roll_call.value, self._news.reader()
        while gateway.roll_call < called <= self._feed.view.upstream.roll_call.value:
            await news.next()
        self._has_begun, reported, live_at = True, 0, loop.time()
        while True:
            version = str(Version(gateway.revision, self._me.id))
            for response in list(self._exchange.responses(version, gateway.roll_call)):
                await self._context.write(response)
            if (applied := self._exchange.applied) != reported:
                loop.call_later(hub.timing.after_ack, self._report, replace(self._me, applied=(reported := applied)))
            await news.next()
            if self._feed.view.current.status == "live":
                live_at = loop.time()
            elif loop.time() - live_at > hub.timing.longest_silence:
                _insist_on_live(self._feed)

    async def _until_nothing_would_be_lost(self) -> None:
        """A live view is never older than the client's, unless etcd has lost its data. Workers then get their grace."""
        mirror, table, news = self._hub.mirror, self._gateway.table, self._news.reader()
        await anyio.sleep(self._hub.timing.settle)  # Each type has its own version, and its own first request.
        await mirror.prove_current(had := self._had or 0)
        with anyio.move_on_after(self._hub.timing.wipe_grace):
            while mirror.applied_revision < had or not (mirror.view.current.workers or mirror.view.current.excluded):
                _insist_on_live(self._feed)
                await news.next()
        while self._gateway.cannot_resolve and not table.listed:
            await news.next()
        _insist_on_live(self._feed)
