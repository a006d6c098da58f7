"""A confirmed drain, and a rolling restart under load, on toy engines that sidecars launch."""

import sys
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import aiohttp
import anyio

from rollbook.discovery import Etcd, RollbookError
from rollbook.discovery._support.latest import Latest
from rollbook.discovery._support.tasks import background, gather, task_group
from rollbook.discovery.etcd.local import free_ports
from rollbook.discovery.frontends.drain_rule import Draining
from rollbook.discovery.sidecar import run_sidecar
from rollbook.discovery.sidecar.config import WorkerSpec, worker_spec
from rollbook.watchers import Worker, drain, frontends, restart, uncordon, watch
from rollbook.watchers.control.restart.passage import Step
from rollbook.watchers.routing import Pool, pool

from ..commands.drain import describe_draining
from ..commands.frontends import print_frontends
from ..output import say
from . import toy_engine

_SCOPE, _ENGINES, _CLIENTS, _PATIENCE = "live", 3, 8, 60


async def show_rollout(etcd: Etcd) -> None:
    say()
    say(f"Sidecars launch {_ENGINES} toy engines, and a gateway's pool routes real HTTP requests to them.")
    async with _engines(etcd), watch(etcd, _SCOPE) as fleet:
        await fleet.wait_for(lambda now: len(now.workers) == _ENGINES, _PATIENCE)
        async with pool(fleet, _url_of) as workers:
            await _show_drain(etcd, workers)
            await _show_restart(etcd, workers)


async def _show_drain(etcd: Etcd, workers: Pool[str]) -> None:
    ticket, is_awaited = await workers.checkout(timeout=_PATIENCE), anyio.Event()

    def show(now: Draining) -> None:
        if "has a request there" in "".join(now.waiting_for):
            if not is_awaited.is_set():
                say(f"  {describe_draining(now)}")
            is_awaited.set()
        elif now.phase != "busy":
            say(f"  {describe_draining(now)}")

    say()
    say("`rollbook drain` waits while the gateway holds a request on the worker. `rollbook frontends` shows that.")
    with anyio.fail_after(_PATIENCE):
        async with task_group() as tasks:
            tasks.start_soon(partial(drain, etcd, ticket.worker.name, progress=show))
            await is_awaited.wait()
            say()
            print_frontends(await frontends(etcd, _SCOPE))
            say()
            say("The request ends.")
            ticket.release()
            released = time.monotonic()
    say(f"  (proved after {(time.monotonic() - released) * 1000:,.0f} ms)")
    await uncordon(etcd, ticket.worker.name)


async def _show_restart(etcd: Etcd, workers: Pool[str]) -> None:
    answers, is_over = Counter[bool](), anyio.Event()

    async def keep_asking() -> None:
        while not is_over.is_set():
            is_whole = await _gets_whole_answer(workers, session)
            answers[is_whole] += 1

    def show(step: Step) -> None:
        if step.stage == "done":
            say(f"  {step.worker} was drained and restarted, and is back; {answers[True]:,} answers so far")

    say()
    say(f"`rollbook restart` replaces each engine's process, while {_CLIENTS} clients stream answers with no retry.")
    started = time.monotonic()
    async with aiohttp.ClientSession() as session, task_group() as tasks:
        tasks.start_soon(gather, [keep_asking] * _CLIENTS)
        await restart(etcd, scope=_SCOPE, timeout=_PATIENCE, progress=show)
        is_over.set()
    say(f"  ({answers.total():,} requests in {time.monotonic() - started:.1f} s, {answers[False]:,} lost)")


async def _gets_whole_answer(workers: Pool[str], session: aiohttp.ClientSession) -> bool:
    try:
        async with workers.acquire() as ticket, session.post(f"{ticket.client}/v1/completions") as response:
            return await response.read() == b"".join(toy_engine.WORDS)
    except (aiohttp.ClientError, RollbookError):
        await anyio.lowlevel.checkpoint()
        return False


async def _url_of(worker: Worker) -> str:
    return worker.url


@asynccontextmanager
async def _engines(etcd: Etcd) -> AsyncIterator[None]:
    async with background() as tasks:
        for number, port in enumerate(free_ports(_ENGINES), 1):
            tasks.start_soon(run_sidecar, etcd, [_spec(number, port)], Latest(0))
        yield


def _spec(number: int, port: int) -> WorkerSpec:
    return worker_spec(
        {
            "url": f"http://127.0.0.1:{port}",
            "endpoint": f"{_SCOPE}.toy.generate",
            "id": f"e{number}",
            "probe_interval": 0.1,
            "command": [sys.executable, "-I", "-S", toy_engine.__file__, str(port)],
        }
    )
