"""Many operators at once while etcd fails, with every revision of its history checked."""

import json
import math
import random
from collections import Counter
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import count

import anyio
import grpc
import pytest
from anyio import to_thread

from rollbook.discovery import Membership, RollbookError, connect
from rollbook.discovery._support.tasks import task_group
from rollbook.discovery.etcd import ops
from rollbook.watchers import Selector, WouldEmpty, cordon, taint, uncordon
from rollbook.watchers.control.manifests import DeclaredModel, ManifestFile, apply
from rollbook.watchers.serve import Access
from tests.rig.cluster import Cluster
from tests.rig.processes import run
from tests.rig.records import key, manifest, name, registered, stored, workers, write
from tests.rig.timing import QUICK
from tests.rig.waiting import eventually
from tests.rig.wire import Wire
from tests.test_serve import CONTROL, client_of

pytestmark = pytest.mark.slow

# What can stand in for each other, by model. The first are ours, two of them groups; the others are as Dynamo's.
UNITS = {
    ("llama", "aggregated"): [[1], [2], [3], [4, 5], [6, 7]],
    ("split", "prefill"): [[8], [9], [10]],
    ("split", "decode"): [[11], [12], [13]],
}
EVERYONE = range(1, 14)
RACKS = {"a": [1, 4], "b": [2, 5, 6], "c": [3, 7]}
FAULTS = "lose_replies", "kill", "cut", "freeze", "freeze_links"
TIMING = replace(QUICK, call_timeout=1.5)


@dataclass
class Promise:
    """A hold is on these workers at each revision from `placed` to `lifting`, and on none from `lifted`."""

    workers: list
    placed: float = math.inf
    lifting: float = 0
    lifted: float = math.inf


class Library:
    def __init__(self, etcd):
        self.etcd = etcd

    async def act(self, verb, hold, worker=None, rack=None):
        """True if it was done, False if it was refused, and None if nobody can tell."""
        action = {"cordon": cordon, "uncordon": uncordon}[verb]
        try:
            results = await action(self.etcd, worker, hold=hold, where=Selector(labels={"rack": rack} if rack else {}))
        except RollbookError as error:
            return False if isinstance(error, WouldEmpty) else None
        return not any(each.error for each in results) or None


class CommandLine:
    def __init__(self, endpoints):
        self.endpoints = endpoints

    async def act(self, verb, hold, worker=None, rack=None):
        done = await run(verb, worker or f"--where=label=rack={rack}", "--hold", hold, etcd=self.endpoints, status=None)
        return False if "--yes" in done.err else done.status == 0 or None


class Grpc:
    def __init__(self, client):
        self.client = client

    async def act(self, verb, hold, worker=None, rack=None):
        target = {"hold": hold} | ({"worker": worker} if worker else {"selector": {"labels": {"rack": rack}}})
        try:
            results = await self.client.call(
                verb.title(), CONTROL, **({"target": target} if verb == "cordon" else target)
            )
        except grpc.aio.AioRpcError as error:
            return False if error.code() is grpc.StatusCode.FAILED_PRECONDITION else None
        return not any(each.error for each in results) or None


class Shift:
    def __init__(self, cluster, wires, oracle, seed):
        self.cluster, self.wires, self.oracle, self.seed = cluster, wires, oracle, seed
        self.promises, self.outcomes, self.is_over = {}, Counter(), False

    async def head(self):
        return await self.oracle.attempt(lambda link: link.revision(b"v1/"), timeout=60)

    async def operate(self, number, operator):
        dice = random.Random(f"{self.seed}/{number}")
        for turn in count():
            if self.is_over:
                return
            rack, one = dice.choice([*RACKS, *[None] * 9]), dice.choice(EVERYONE)
            target = {"rack": rack} if rack else {"worker": name(one)}
            promise = self.promises[hold := f"{number}.{turn}"] = Promise(RACKS[rack] if rack else [one])
            done = await operator.act("cordon", hold, **target)
            self.outcomes[type(operator), done] += 1
            if done is False:
                promise.lifted = 0
                continue
            if done:
                promise.placed = await self.head()
                await anyio.sleep(dice.uniform(0, 0.1))
                promise.lifting = await self.head()
            while not await operator.act("uncordon", hold, **target):
                await anyio.sleep(0.05)
            if done:  # A call that failed may still take effect later.
                promise.lifted = await self.head()

    async def meddle(self, etcd):
        """Changes the budgets, and edits the marks that the holds are in."""
        dice = random.Random(f"{self.seed}/meddler")
        while not self.is_over:
            models = [DeclaredModel(model, dice.randint(1, most)) for model, most in (("llama", 4), ("split", 2))]
            with suppress(RollbookError):
                await apply(etcd, ManifestFile("prod", tuple(dice.sample(models, dice.randint(1, 2)))), prune=True)
                for _ in range(3):
                    await taint(etcd, name(dice.choice(EVERYONE)), set=dice.sample("ab", dice.randrange(2)))
                    await anyio.sleep(0.03)

    async def strike(self, fault, dice):
        member = max(self.cluster.members, key=lambda each: each.metric("etcd_server_is_leader"))
        wires = [wire for each in dice.sample(self.wires, 4) for wire in each]
        if fault == "kill":
            member.kill()
            await anyio.sleep(1)
            member.start()
            await to_thread.run_sync(member.wait_ready)
        elif fault == "freeze":
            member.freeze()
            await anyio.sleep(2)
            member.thaw()
        elif fault == "lose_replies":
            for wire in wires:
                wire.lose_reply_to(b'"cordoned":true')
            await anyio.sleep(1)
        elif fault in ("cut", "freeze_links"):
            for wire in wires:
                wire.cut() if fault == "cut" else wire.freeze()
            await anyio.sleep(1.5)
            for wire in wires:
                wire.mend()

    async def until_more_is_done(self):
        enough = self.outcomes.total() + 40
        await eventually(lambda: self.outcomes.total() >= enough, timeout=90)

    async def violations(self, first):
        """From the stored JSON alone, so that no rule of ours judges itself."""
        found, before = [], None
        for revision in range(first, await self.head() + 1):
            records = await stored(self.oracle, revision)
            marks = {number: json.loads(records.get(key("marks", number), "{}")) for number in EVERYONE}
            out = {number for number, mark in marks.items() if mark.get("cordoned")}
            left = {duty: sum(out.isdisjoint(unit) for unit in units) for duty, units in UNITS.items()}
            for duty in UNITS if before else ():
                (declared,) = manifest(duty[0])
                if left[duty] < min(before[duty], json.loads(records.get(declared, "{}")).get("min_ready", 1)):
                    found.append(("budget", revision, duty))
            before = left
            held = {(hold, number) for number in out for hold in marks[number]["holds"]}
            found += [("back", revision, hold) for hold, _ in held if revision >= self.promises[hold].lifted]
            for hold, promise in self.promises.items():
                if promise.placed <= revision <= promise.lifting:
                    found += [("lost", revision, hold) for number in promise.workers if (hold, number) not in held]
        return found


async def work_a_shift(seed, faults):
    with Cluster(size=3) as cluster, ExitStack() as wiring:
        wires = [[wiring.enter_context(Wire(member.address)) for member in cluster.members] for _ in range(8)]
        for_cli, for_serve, *others = (",".join(wire.address for wire in each) for each in wires)
        async with AsyncExitStack() as stack:
            enter = stack.enter_async_context
            oracle = await enter(connect(cluster.endpoints, timing=TIMING))
            for unit in UNITS["llama", "aggregated"]:
                for rank, number in enumerate(unit):
                    group = Membership(f"g{unit[0]}", rank, 2) if len(unit) == 2 else None
                    labels = {"rack": next(rack for rack, numbers in RACKS.items() if number in numbers)}
                    await enter(registered(oracle, number, id=number, ttl=60, group=group, labels=labels))
            for role in ("prefill", "decode"):
                numbers = [number for (number,) in UNITS["split", role]]
                first = await write(oracle, workers(numbers, model="split", fields={"worker_type": role}))
            client = await enter(client_of(for_serve, timing=TIMING, access=Access(control_token=CONTROL)))
            meddler, *connections = [await enter(connect(each, timing=TIMING)) for each in others]
            operators = [CommandLine(for_cli), Grpc(client), Grpc(client), *map(Library, connections)]
            shift, dice = Shift(cluster, wires, oracle, seed), random.Random(seed)
            async with task_group() as tasks:
                tasks.start_soon(shift.meddle, meddler)
                for number, operator in enumerate(operators):
                    tasks.start_soon(shift.operate, number, operator)
                for fault in faults:
                    await shift.until_more_is_done()
                    await shift.strike(fault, dice)
                await shift.until_more_is_done()
                shift.is_over = True
            return await shift.violations(first), shift.outcomes


async def test_no_budget_is_broken_and_no_hold_is_lost_or_brought_back():
    violations, outcomes = await work_a_shift(1, FAULTS)
    assert violations == []
    assert all(outcomes[kind, done] for kind in (Library, Grpc) for done in (True, False))
    assert outcomes[CommandLine, True] + outcomes[CommandLine, False]


async def test_the_run_catches_a_cordon_with_no_guard(monkeypatch):
    monkeypatch.setattr(ops, "none_newer", lambda *_: ops.unchanged(b"v1/none", None))
    for seed in range(5):
        if "budget" in {kind for kind, *_ in (await work_a_shift(seed, ["none"] * 3))[0]}:
            return
    pytest.fail("the planted bug was not found")
