"""Choosing the member to talk to."""

import random
from collections import defaultdict

import anyio

from .._support.resolving import Server, resolve
from .._support.tasks import task_group
from ..errors import AccessDenied, EtcdError, Unreachable
from .link import Link, Token
from .settings import Settings

# How long one address is given before the next is tried beside it.
_HEAD_START = 0.25


async def servers_behind(name: str, settings: Settings) -> list[Server]:
    try:
        return await resolve(name, settings.timing.call_timeout)
    except Unreachable as error:
        raise Unreachable(f"etcd at {error}") from None


async def dial(settings: Settings, token: Token, failed: Server | None) -> Link:
    """The first address of any endpoint to prove a quorum, logged in. A dead one delays the others only briefly.

    Names are resolved anew, and the server that has just `failed` comes last among those of its name.
    """
    tried: list[Link] = []
    errors: defaultdict[str, list[EtcdError]] = defaultdict(list)
    winner = chosen = None
    open_to_all: set[Link] = set()

    async def try_name(name: str, done: anyio.Event) -> None:
        try:
            servers = await servers_behind(name, settings)
        except Unreachable as error:
            errors[name].append(error)
        else:
            refused = None
            async with task_group() as attempts:
                for server in sorted(servers, key=lambda server: (server == failed, random.random())):
                    await _head_start(refused)
                    tried.append(Link(server, settings, token))
                    attempts.start_soon(try_link, tried[-1], refused := anyio.Event())
        done.set()

    async def try_link(link: Link, refused: anyio.Event) -> None:
        nonlocal winner
        try:
            if await link.reach():
                open_to_all.add(link)
        except EtcdError as error:
            errors[link.server.name].append(error)
            refused.set()
        else:
            winner = winner or link
            race.cancel_scope.cancel()

    suspect, done = failed and failed.name, None
    try:
        async with task_group() as race:
            for name in sorted(settings.addresses, key=lambda name: (name == suspect, random.random())):
                await _head_start(done)
                race.start_soon(try_name, name, done := anyio.Event())
        if winner is None:
            # One refusal speaks for its name, whose other addresses may be of a family that etcd doesn't listen on.
            refusals = [[each for each in some if isinstance(each, AccessDenied)] for some in errors.values()]
            kind, causes = (AccessDenied, refusals) if all(refusals) else (Unreachable, list(errors.values()))
            raise kind("; ".join(sorted(str(each) for some in causes for each in some)))
        if token.text or winner not in open_to_all:
            await _log_in(winner, token)
        chosen = winner
        return chosen
    finally:
        for link in tried:
            if link is not chosen:
                await link.close()


async def _log_in(link: Link, token: Token) -> None:
    try:
        await link.ping()
    except Unreachable:
        # A simple token names a raft index, and after a wipe or restore etcd waits for that index to come.
        token.text = None
        raise


async def _head_start(over: anyio.Event | None) -> None:
    """For the attempt before, if there was one."""
    if over:
        with anyio.move_on_after(_HEAD_START):
            await over.wait()
