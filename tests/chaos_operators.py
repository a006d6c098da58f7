"""The chaos run's operators, who give random commands through the library and through gRPC."""

import random
from contextlib import suppress
from functools import partial

import anyio
import grpc

from rollbook.discovery import RollbookError
from rollbook.watchers import Selector, clear_marks, cordon, drain, frontends, restart, set_weight, taint, uncordon
from rollbook.watchers.control.manifests import DeclaredModel, ManifestFile, apply
from tests.test_serve import CONTROL

RACK = {"rack": "operated"}
_PATIENCE = 10


def by_library(etcd, names, dice):
    name, rack = dice.choice(names), Selector(labels=RACK)
    declared = ManifestFile("prod", (DeclaredModel("llama", dice.randrange(1, 100)),))
    return [
        partial(cordon, etcd, name, duration=dice.choice([None, 2])),
        partial(drain, etcd, where=rack),
        partial(uncordon, etcd, name),
        partial(taint, etcd, name.rpartition("/")[2], set=dice.sample("xy", 1)),
        partial(set_weight, etcd, where=rack, weight=dice.choice([None, 2])),
        partial(restart, etcd, name, command="true", restarts=False),
        partial(clear_marks, etcd, where=rack),
        partial(apply, etcd, declared),
        partial(frontends, etcd),
    ]


def by_grpc(processes, names, dice):
    """Also on the sidecar's worker."""
    call, worker = processes.client.call, dice.choice([dice.choice(names), processes.engine_url])
    return [
        partial(call, "Drain", CONTROL, target={"worker": worker}, force=True),
        partial(call, "Uncordon", CONTROL, worker=worker),
        partial(call, "Taint", CONTROL, target={"worker": worker}, edit="SET", taints=dice.sample("xy", 1)),
    ]


async def keep_operating(commands, report, seed):
    """A fault may make any command fail, but only with an error of ours."""
    dice = random.Random(seed)
    while True:
        await anyio.sleep(dice.uniform(0, 1))
        outcome = "failed"
        with anyio.move_on_after(_PATIENCE), suppress(RollbookError):
            try:
                await dice.choice(commands(dice))()
                outcome = "done"
            except grpc.aio.AioRpcError as error:
                assert error.code() not in (grpc.StatusCode.UNKNOWN, grpc.StatusCode.INTERNAL), error
        report.commands[commands.func.__name__, outcome] += 1
