"""The watch that a command reads, from etcd or a relay."""

import math
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from rollbook.discovery import InvalidInput, Unreachable, connect
from rollbook.discovery.etcd.settings import start_timeout
from rollbook.discovery.format.keys import parse_scope
from rollbook.watchers import Selector, Watch, connect_relay, watch

from .options import is_relayed, patience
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
