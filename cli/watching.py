"""The view of the fleet that a command reads, from etcd or a relay."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from rollbook.discovery import InvalidInput, Unreachable, connect
from rollbook.discovery.etcd.settings import Settings, start_timeout
from rollbook.discovery.format.keys import parse_scope
from rollbook.watchers import Selector, Snapshot, Watch, connect_relay, watch
from rollbook.watchers.control.excerpt import Excerpt, read_excerpt

from .options import connected, is_relayed, patience
from .output import warn


@asynccontextmanager
async def watched(
    etcd: str | None, relay: str | None, scope: str, where: list[str] | Selector | None, timeout: float | None = None
) -> AsyncIterator[Watch]:
    if etcd and relay:
        raise InvalidInput("give --etcd or --relay, not both")
    # Before connecting, so that a typing error is named even while etcd is away.
    parse_scope(scope)
    selector = where if isinstance(where, Selector) else Selector.parse(where or ())
    connection = (
        connect_relay(relay, timeout=timeout or patience())
        if is_relayed(etcd, relay)
        else connect(etcd, timeout=timeout or patience())
    )
    async with connection as source, watch(source, scope, selector) as fleet:
        if fleet.current.status != "live":
            warn(f"the view is stale, and may be out of date: {fleet.current.error}")
        yield fleet


async def read_part(
    etcd: str | None, relay: str | None, scope: str, add: Callable[[Excerpt], Awaitable[None]]
) -> Snapshot:
    """At least what `add` asks for. A relay, and the disk cache that stands in for etcd, give only a whole scope."""
    parse_scope(scope)
    if is_relayed(etcd, relay) or Settings.resolve(etcd).caching:
        async with watched(etcd, relay, scope, None) as fleet:
            return fleet.current
    async with connected(etcd) as connection:
        return await read_excerpt(connection, scope, add)


@asynccontextmanager
async def watched_patiently(etcd: str | None, relay: str | None, scope: str, where: Selector) -> AsyncIterator[Watch]:
    """For a command that a router depends on. If it starts during an outage, it says so once, and waits."""
    async with AsyncExitStack() as stack:
        try:
            fleet = await stack.enter_async_context(watched(etcd, relay, scope, where))
        except Unreachable as error:
            if start_timeout(math.inf) < math.inf:
                raise
            warn(f"waiting for the fleet: {str(error).partition(' (gave up')[0]}")
            fleet = await stack.enter_async_context(watched(etcd, relay, scope, where, math.inf))
        yield fleet
