"""`/feeds/NAME`: the fleet for programs that poll."""

from collections.abc import Awaitable, Callable
from functools import lru_cache, partial

from aiohttp import web

from rollbook.discovery.errors import InvalidInput, Unreachable
from rollbook.discovery.format.cards import Role
from rollbook.discovery.format.keys import format_scope, parse_scope

from ..fleet.selector import Selector
from ..fleet.snapshot import Snapshot
from ..outputs.feeds import HTTP_FEEDS, Format
from ..outputs.options import RenderOptions
from .hub import Hub
from .kept_feeds import KeptFeeds


def feed_routes(hub: Hub) -> dict[str, Callable[[web.Request], Awaitable[web.Response]]]:
    kept = KeptFeeds(hub)
    return {f"/feeds/{name}": partial(_feed, hub, kept, format) for name, format in HTTP_FEEDS.items()}


def _scope_and_selector(request: web.Request) -> tuple[str, Selector]:
    terms = [f"{name}={value}" for name, value in request.query.items() if name not in ("scope", "allow_stale")]
    return format_scope(parse_scope(_single(request, "scope", ""))), Selector.parse(terms)


def _single(request: web.Request, name: str, default: str) -> str:
    if len(values := set(request.query.getall(name, [default]))) > 1:
        raise InvalidInput(f"{name} is given more than once, and a feed takes one")
    return values.pop()


async def _feed(hub: Hub, kept: KeptFeeds, format: Format, request: web.Request) -> web.Response:
    """An answer has all that etcd had when the request came, so that no server gives less than another has given."""
    scope, where = _scope_and_selector(request)
    if (allow_stale := _single(request, "allow_stale", "false")) not in ("true", "false"):
        raise InvalidInput("allow_stale must be true or false")
    async with hub.feed(scope, viewed := format.view_for(where)) as feed:
        kept.keep(feed, scope, viewed)
        # Also if the view is stale: the proxy goes on routing by what it has.
        fetched = hub.pollers.polled(request, scope) if format.is_routed_by else None
        if allow_stale == "false":
            await hub.mirror.prove_current(0)
            if feed.view.current.status != "live":
                raise Unreachable(f"this server's view is stale, and another's may be newer: {feed.view.current.error}")
        if format.has_routes and hub.awaits_workers:
            raise Unreachable("etcd has just come back with no workers, and they may yet return")
        roll_call = feed.view.upstream.roll_call.value
        departed = hub.departed.names(feed.view.scope, where.model) if format.has_routes else frozenset()
        snapshot, body = await feed.encoder.render(_renderer(format, where.role, departed))
    if fetched:
        fetched(roll_call)
    headers = {"X-Rollbook-Status": snapshot.status, "X-Rollbook-Revision": str(snapshot.revision)}
    return web.Response(body=body, content_type="application/json", headers=headers)


@lru_cache(maxsize=256)
def _renderer(format: Format, role: Role | None, departed: frozenset[str]) -> Callable[[Snapshot], bytes]:
    """The same function for the same arguments, since the encoder keeps its results by identity."""
    return lambda snapshot: format.render(snapshot, RenderOptions(role=role, departed=departed)).content
