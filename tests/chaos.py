"""Random faults during churn, with every snapshot checked against etcd's own history.

Watchers read etcd, or two relays, or one address that balances between those. None may go back to an older revision.
Each has a pool, and some workers are drained again and again throughout. No request may reach one after its proof.
Operators give other commands meanwhile. A `serve`, a sidecar and two pools also run in processes of their own, and the
run fails if the memory of one of those drifts upwards.

python -m tests.chaos --seconds 1200 --seed 1
"""

import argparse
import logging
import os
import random
from collections import Counter
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass, field
from functools import partial
from unittest.mock import patch

import anyio
from anyio import to_thread
from msgspec.structs import replace

from rollbook.discovery import Membership, ModelCard, connect
from rollbook.discovery._support.latest import Latest
from rollbook.discovery._support.tasks import background, task_group
from rollbook.watchers import connect_relay, watch
from rollbook.watchers.fleet.entries import as_worker
from rollbook.watchers.routing import pool
from rollbook.watchers.sources.replica import RUNNING
from tests.chaos_drains import DRAINED, TAINT, Drains
from tests.chaos_operators import RACK, by_grpc, by_library, keep_operating
from tests.chaos_processes import MOST_DRIFT_MIB, POOLS, PROCESSES, SIDECARS_ENDPOINT, describe, drift, started
from tests.rig.cluster import Cluster
from tests.rig.draining import idle_worker
from tests.rig.history import History
from tests.rig.pools import url_of
from tests.rig.records import assert_converged, joined, registered, stored
from tests.rig.serving import served
from tests.rig.waiting import eventually
from tests.rig.wire import Wire

REGISTRATIONS, REGISTRAR_CONNECTIONS, WATCHERS, RELAYS = 200, 10, 3, 2
FAULTS = ("kill", "freeze", "cut", "freeze_link", "relay_behind", "compact", "wipe")
DRAINED_NUMBERS, OPERATED_NUMBERS = range(20, 24), range(24, 30)
# No proof covers a frontend that is cut off for longer than its lease, so theirs outlast every fault.
FRONTEND_TTL = 30
FINDINGS = ("violations", "backwards", "late", "ended", "drifts")


@dataclass
class Report:
    faults: Counter = field(default_factory=Counter)
    checked: int = 0
    violations: list = field(default_factory=list)
    backwards: list = field(default_factory=list)
    requests: int = 0
    drains: Counter = field(default_factory=Counter)
    late: list = field(default_factory=list)
    commands: Counter = field(default_factory=Counter)
    ended: list = field(default_factory=list)
    drifts: list = field(default_factory=list)
    resident_mib: dict = field(default_factory=dict, repr=False)

    def has(self, findings=FINDINGS):
        return any(getattr(self, each) for each in findings)

    def judge_memory(self, names, most):
        grown = {name: drift(self.resident_mib.get(name, ())) for name in names}
        self.drifts = [f"{name} grew by {mib:.1f} MiB" for name, mib in grown.items() if mib > most]


def digest(snapshot):
    cards = (worker.stored_card.json for each in snapshot.verdicts() if (worker := as_worker(each)))
    return hash((frozenset(snapshot.verdicts()), frozenset(snapshot.groups.values()), frozenset(cards)))


def standing(workers):
    return {
        each.name: (replace(each.lifecycle, counted_for=0), bool(each.mark and each.mark.cordoned))
        for each in workers
        if not each.name.startswith(SIDECARS_ENDPOINT)
    }


class Chaos:
    def __init__(self, cluster, wires, fronts, oracle, seed, processes):
        """`wires` has each client's to etcd, the relays' first. `fronts` lead to the relays."""
        self.cluster, self.wires, self.fronts, self.oracle, self.seed = cluster, wires, fronts, oracle, seed
        self.processes = processes
        self.newest = {}  # The revision that each watcher has reached in this history.
        self.random = random.Random(seed)
        self.report = Report()
        self.calm = Latest(False)
        self.workers, self.fleets = {}, []
        self.history, self.truth, self.unchecked = History(cluster, oracle), {}, []
        self.wiped_marks = set()
        self.drains = Drains(self.report, seed)

    def note(self, fleet, snapshot):
        if snapshot.revision < self.newest.get(fleet, 0):
            self.report.backwards.append((self.newest[fleet], snapshot.revision))
        if snapshot.status == "live" or fleet in self.newest:  # After a wipe, stale views are of the old history.
            self.newest[fleet] = snapshot.revision
        if snapshot.status == "live" and not any(map(self.is_from_before_a_wipe, snapshot.verdicts())):
            self.unchecked.append((snapshot.revision, digest(snapshot)))

    def is_from_before_a_wipe(self, verdict):
        """A watcher keeps a worker that etcd lost, and also a cordon, until the registrar has spoken."""
        return verdict.unconfirmed or verdict.mark in self.wiped_marks

    async def check(self):
        """Join etcd from scratch at each revision that a watcher has published, and compare."""
        due, self.unchecked = self.unchecked, []
        await self.history.catch_up()
        for revision in {revision for revision, _ in due if revision in self.history.records} - self.truth.keys():
            self.truth[revision] = digest(joined(self.history.records[revision]))
            await anyio.sleep(0)
        self.report.checked += len(due)
        self.report.violations += [revision for revision, seen in due if self.truth.get(revision) != seen]

    async def live(self, etcd, number):
        """One worker's life: it changes, and now and then leaves and returns."""
        dice = random.Random(f"{self.seed}/{number}")
        group = Membership(f"g{number // 4}", number % 4, 4) if number < 20 else None
        while True:
            async with registered(etcd, number, ttl=5, group=group) as me:
                self.workers[number] = me
                while dice.random() > 0.1:
                    await anyio.sleep(dice.uniform(0, 30))
                    await self.calm.until(lambda calm: not calm)
                    await me.update(
                        taints=dice.sample("abcd", 2),
                        adapters=dice.sample(["sql", "law"], dice.randrange(3)),
                        card=ModelCard(name="llama", migration_limit=dice.randrange(2)),
                        state=dice.choice(["ready"] * 5 + ["draining"]),
                    )
                del self.workers[number]

    async def stay(self, etcd, number):
        options = {"taints": {TAINT}} if number in DRAINED_NUMBERS else {"labels": RACK}
        async with idle_worker(etcd, number, ttl=5, **options) as self.workers[number]:
            await anyio.sleep_forever()

    async def strike(self, fault):
        member, wires = self.random.choice(self.cluster.members), self.random.sample(self.wires, 4)
        length = self.random.uniform(0.5, 7)
        if fault == "kill":
            member.kill()
            await anyio.sleep(length)
            member.start()
            await to_thread.run_sync(member.wait_ready)
        elif fault == "freeze":
            member.freeze()
            await anyio.sleep(length)
            member.thaw()
        elif fault in ("cut", "freeze_link"):
            wires.append(self.wires[-1])  # Always a watcher too.
            self.on_each(wires, Wire.cut if fault == "cut" else Wire.freeze)
            await anyio.sleep(length)
            self.on_each(wires, Wire.mend)
        elif fault == "relay_behind":
            for behind, ahead in self.random.sample([(0, 1), (1, 0)], 2):
                self.fronts[behind].cut()
                self.on_each([self.wires[behind]], Wire.freeze)
                await anyio.sleep(1.5)  # It falls behind, and doesn't know yet.
                self.fronts[behind].mend()
                self.fronts[ahead].cut()
                await anyio.sleep(length / 2)
                self.fronts[ahead].mend()
                self.on_each([self.wires[behind]], Wire.mend)
        elif fault == "compact":
            await self.check()
            await to_thread.run_sync(self.cluster.ctl, "--command-timeout=30s", "compact", str(self.history.head))
        else:
            # The history must be read before it is destroyed, so clients are cut off first.
            self.on_each(self.wires, Wire.cut)
            await eventually(lambda: all(replica.view.current.status == "stale" for replica in RUNNING))
            await self.check()
            while self.unchecked:  # A view that was stale only by its lag can still turn live.
                await self.check()
            shown = (each for replica in RUNNING for each in replica.view.current.excluded.values())
            self.wiped_marks |= {each.mark for each in shown if each.state == "cordoned" and each.mark}
            self.cluster.wipe()
            self.history, self.truth, self.newest = History(self.cluster, self.oracle), {}, {}
            self.drains.roll_is_lost = True
            await to_thread.run_sync(self.cluster.start)
            self.on_each(self.wires, Wire.mend)
            await self.drains.until_announced(self.oracle, len(self.fleets) + POOLS * bool(self.processes))

    @staticmethod
    def on_each(clients, action):
        for wires in clients:
            for wire in wires:
                action(wire)

    async def run(self, connections, sources, seconds, stop_at):
        async with AsyncExitStack() as stack:
            for source in sources:
                self.fleets.append(fleet := await stack.enter_async_context(watch(source)))
                stack.enter_context(fleet._view.listening(partial(self.note, fleet)))
            pools = [await stack.enter_async_context(pool(each, url_of, DRAINED)) for each in self.fleets]
            tasks = await stack.enter_async_context(background())
            for number in range(REGISTRATIONS):
                life = self.stay if number in (*DRAINED_NUMBERS, *OPERATED_NUMBERS) else self.live
                tasks.start_soon(life, connections[number % REGISTRAR_CONNECTIONS], number)
                if number % REGISTRAR_CONNECTIONS == 0:  # All at once, they would lose their leases on a busy machine.
                    await eventually(partial(self.workers.get, number))
            await eventually(lambda: len(self.workers) == REGISTRATIONS)
            for number, workers in enumerate(pools):
                tasks.start_soon(self.drains.keep_sending, workers, number)
            async with task_group() as draining:
                for number, etcd in zip(DRAINED_NUMBERS, connections, strict=False):
                    draining.start_soon(self.drains.keep_draining, etcd, self.workers[number].name, number)
                async with background() as beside:
                    if self.processes:
                        self.start_operators(beside, connections[-1])
                        beside.start_soon(self.processes.keep_measuring, self.report)
                    await self.keep_striking(seconds, stop_at)
                if not self.report.has(stop_at):  # A short run's faults may have left no drain a chance.
                    await eventually(lambda: self.report.drains["idle"], timeout=90)
                self.drains.is_over = True
                if self.report.has(stop_at):
                    draining.cancel_scope.cancel()
                    return
            await self.settle()

    def start_operators(self, tasks, etcd):
        names = [self.workers[number].name for number in OPERATED_NUMBERS]
        ways = partial(by_library, etcd, names), partial(by_grpc, self.processes, names)
        for number, commands in enumerate(ways * 2):
            tasks.start_soon(keep_operating, commands, self.report, f"{self.seed}/operator/{number}")

    async def keep_striking(self, seconds, stop_at):
        end = anyio.current_time() + seconds
        while anyio.current_time() < end:
            for fault in self.random.sample(FAULTS, len(FAULTS)):
                await self.strike(fault)
                self.report.faults[fault] += 1
                await anyio.sleep(self.random.uniform(0.5, 3))
                await self.check()
                if self.report.has(stop_at):
                    return

    async def settle(self):
        self.calm.set(True)

        async def all_are_as_they_want():
            truth = joined(await stored(self.oracle))
            wanted = standing(self.workers.values())
            return len(wanted) == REGISTRATIONS and standing(truth.verdicts()) == wanted

        await eventually(all_are_as_they_want, timeout=60)
        for fleet in self.fleets:
            await assert_converged(self.oracle, fleet)
        await self.check()


async def chaos(seconds, seed, version, stop_at=FINDINGS, in_full=True, most_drift=MOST_DRIFT_MIB):
    """Without `in_full`, there are no operators and no other processes."""
    outside = PROCESSES * in_full
    with Cluster(version, size=3) as cluster, ExitStack() as wiring:
        wiring.enter_context(patch.dict(os.environ, ETCD_LEASE_TTL=str(FRONTEND_TTL)))
        clients = range(RELAYS + outside + REGISTRAR_CONNECTIONS + WATCHERS)
        wires = [[wiring.enter_context(Wire(member.address)) for member in cluster.members] for _ in clients]
        async with AsyncExitStack() as stack:
            addresses = [",".join(wire.address for wire in each) for each in wires]
            relays = [await stack.enter_async_context(served(each)) for each in addresses[:RELAYS]]
            processes = await stack.enter_async_context(started(*addresses[RELAYS:][:outside])) if in_full else None
            connections = [await stack.enter_async_context(connect(each)) for each in addresses[RELAYS + outside :]]
            fronts = [wiring.enter_context(Wire(each.grpc)) for each in relays]
            balancer = wiring.enter_context(Wire(*(each.address for each in fronts)))
            routes = ",".join(each.address for each in fronts), balancer.address
            relayed = [await stack.enter_async_context(connect_relay(each)) for each in routes]
            oracle = await stack.enter_async_context(connect(cluster.endpoints))
            run = Chaos(cluster, wires, fronts, oracle, seed, processes)
            await run.run(connections, connections[-WATCHERS:] + relayed, seconds, stop_at)
    run.report.judge_memory(processes.by_name if processes else (), most_drift)
    return run.report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1200, help="It then ends its round of faults.")
    parser.add_argument("--most-drift", type=float, default=MOST_DRIFT_MIB, metavar="MIB")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--etcd", choices=["3.4", "3.5"], default="3.5")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    whole_run = partial(chaos, arguments.seconds, arguments.seed, arguments.etcd, most_drift=arguments.most_drift)
    report = anyio.run(whole_run)
    print(report, *(describe(*each) for each in report.resident_mib.items()), sep="\n")
    raise SystemExit(report.has())
