"""`/feeds/NAME`: the fleet for programs that poll."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial

from aiohttp import web

from rollbook.discovery.format.keys import format_scope

from ..fleet.selector import Selector
from ..fleet.snapshot import Snapshot
from ..outputs.feeds import FEEDS, ROUTING_FEEDS
from ..outputs.snapshot_json import encode
from .hub import Feed, Hub


def feed_routes(hub: Hub) -> dict[str, Callable[[web.Request], Awaitable[web.Response]]]:
    return {f"/feeds/{name}": partial(_feed, hub, name) for name in FEEDS}


def requested(hub: Hub, request: web.Request) -> AbstractAsyncContextManager[Feed]:
    """The view that the request's scope and selector ask for."""
    terms = [f"{name}={value}" for name, value in request.query.items() if name != "scope"]
    return hub.feed(request.query.get("scope", ""), Selector.parse(terms))


async def _feed(hub: Hub, name: str, request: web.Request) -> web.Response:
    async with requested(hub, request) as feed:
        if name in ROUTING_FEEDS and request.method == "GET":
            hub.pollers.polled(request, format_scope(feed.view.scope), feed.view.upstream.roll_call.value)
        snapshot, body = await feed.encoder.render(_encoded, FEEDS[name])
    headers = {"X-Rollbook-Status": snapshot.status, "X-Rollbook-Revision": str(snapshot.revision)}
    return web.Response(body=body, content_type="application/json", headers=headers)


def _encoded(snapshot: Snapshot, render: Callable[[Snapshot], object]) -> bytes:
    return encode(render(snapshot))
