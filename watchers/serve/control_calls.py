"""`rollbook.v1.Discovery`: the calls that change the fleet."""

import math
from collections.abc import Iterable
from typing import Any

import anyio

from rollbook.discovery._support.tasks import task_group
from rollbook.discovery.errors import InvalidInput
from rollbook.discovery.format.keys import parse_scope
from rollbook.discovery.frontends.drain_rule import Draining

from ..control import actions
from ..control.drain import drain
from ..control.target import ActionResult
from ..wire import discovery_pb2 as pb
from ..wire.messages import read_selector
from .context import Context, caller
from .hub import Hub

_EDITS = {pb.TaintRequest.ADD: "add", pb.TaintRequest.REMOVE: "remove", pb.TaintRequest.SET: "set"}


class ControlCalls:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub

    async def taint(self, request: pb.TaintRequest, context: Context) -> None:
        if request.edit not in _EDITS:
            raise InvalidInput("edit must be ADD, REMOVE or SET")
        arguments = _target(request.target)
        arguments[_EDITS[request.edit]] = request.taints
        await _report(await actions.taint(self._hub.etcd, by=caller(context), **arguments), context)

    async def set_weight(self, request: pb.WeightRequest, context: Context) -> None:
        weight = request.weight if request.HasField("weight") else None
        results = await actions.set_weight(self._hub.etcd, weight=weight, by=caller(context), **_target(request.target))
        await _report(results, context)

    async def prune_models(self, request: pb.PruneRequest, context: Context) -> None:
        hub, scope = self._hub, parse_scope(request.scope)
        if len(scope) > 1:
            raise InvalidInput("a model belongs to a namespace, so the scope can be no narrower")
        cleared = await actions.clear_last_words(hub.etcd, request.scope, request.model)
        await hub.mirror.prove_current(0)
        forgotten = hub.history.forget(
            lambda namespace, name: scope in ((), (namespace,)) and request.model in ("", name)
        )
        for namespace, name in sorted({*cleared, *forgotten}):
            await context.write(pb.Models(models=[pb.Model(namespace=namespace, name=name)]).SerializeToString())

    async def cordon(self, request: pb.CordonRequest, context: Context) -> None:
        await _report(await actions.cordon(self._hub.etcd, **_cordon(request, context)), context)

    async def uncordon(self, request: pb.Target, context: Context) -> None:
        results = await actions.uncordon(
            self._hub.etcd, hold=request.hold or None, by=caller(context), **_target(request)
        )
        await _report(results, context)

    async def drain(self, request: pb.CordonRequest, context: Context) -> None:
        sender, receiver = anyio.create_memory_object_stream[Draining](math.inf)

        async def run() -> None:
            with sender:
                await drain(self._hub.etcd, wait=request.wait, progress=sender.send_nowait, **_cordon(request, context))

        with receiver:
            async with task_group() as tasks:
                tasks.start_soon(run)
                async for now in receiver:
                    fields: dict[str, Any] = {**now._asdict(), "phase": now.phase.upper()}
                    await context.write(pb.DrainProgress(**fields).SerializeToString())


def _target(target: pb.Target) -> dict[str, Any]:
    return {
        "worker": target.worker or None,
        "scope": target.scope or None,
        "where": read_selector(target.selector),
        "dry_run": target.dry_run,
    }


def _cordon(request: pb.CordonRequest, context: Context) -> dict[str, Any]:
    return _target(request.target) | {
        "reason": request.reason,
        "force": request.force,
        "hold": request.target.hold or None,
        "duration": request.duration or None,
        "by": caller(context),
    }


async def _report(outcomes: Iterable[ActionResult], context: Context) -> None:
    for outcome in outcomes:
        await context.write(pb.Outcome(**outcome._asdict()).SerializeToString())
