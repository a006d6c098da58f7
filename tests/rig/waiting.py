"""Waiting on conditions that nothing announces."""

import inspect
from contextlib import suppress

import aiohttp
import anyio

from rollbook.watchers.fleet.entries import state_of

PATIENCE = 30


async def eventually(condition, timeout=PATIENCE):
    """The condition's first true value."""
    with anyio.fail_after(timeout):
        while True:
            value = condition()
            if inspect.isawaitable(value):
                value = await value
            if value:
                return value
            await anyio.sleep(0.02)


async def until(fleet, condition):
    try:
        return await fleet.wait_for(condition, PATIENCE)
    except TimeoutError:
        last = fleet.current
        raise AssertionError(f"never met; last: {last} {last.error} {last.workers} {last.excluded}") from None


async def live_with(fleet, count):
    """A live snapshot of exactly this many workers, all confirmed."""
    return await until(
        fleet,
        lambda s: s.status == "live" and len(s.workers) == count and not any(w.unconfirmed for w in s.verdicts()),
    )


async def becomes(fleet, state, condition=lambda _: True):
    """The only worker, once it is in this state."""
    snapshot = await until(fleet, lambda s: any(state_of(each) == state and condition(each) for each in s.verdicts()))
    return next(snapshot.verdicts())


async def status_of(url, method="GET", **options):
    """None while nothing answers."""
    with suppress(aiohttp.ClientError):
        async with aiohttp.ClientSession() as session, session.request(method, url, **options) as response:
            await response.read()
            return response.status
    return None
