"""Random faults during churn, with every snapshot checked against etcd's own history.

Watchers read etcd, or two relays, or one address that balances between those. None may go back to an older revision.

python -m tests.chaos --seconds 1200 --seed 1
"""

import argparse
import logging
import random
from collections import Counter
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass, field
from functools import partial

import anyio
from anyio import to_thread

from rollbook.discovery import Membership, ModelCard, connect
from rollbook.discovery._support.latest import Latest
from rollbook.discovery._support.tasks import background
from rollbook.watchers import connect_relay, watch
from rollbook.watchers.fleet.entries import as_worker
from rollbook.watchers.sources.replica import RUNNING
from tests.rig.cluster import Cluster
from tests.rig.processes import resident_mib
from tests.rig.records import assert_converged, joined, registered, stored
from tests.rig.serving import served
from tests.rig.waiting import eventually
from tests.rig.wire import Wire

REGISTRATIONS, REGISTRAR_CONNECTIONS, WATCHERS, RELAYS = 200, 10, 3, 2
FAULTS = ("kill", "freeze", "cut", "freeze_link", "relay_behind", "compact", "wipe")


@dataclass
class Report:
    faults: Counter = field(default_factory=Counter)
    checked: int = 0
    violations: list = field(default_factory=list)
    backwards: list = field(default_factory=list)
    resident_mib: list = field(default_factory=list)


def digest(snapshot):
    cards = (worker.stored_card.json for each in snapshot.verdicts() if (worker := as_worker(each)))
    return hash((frozenset(snapshot.verdicts()), frozenset(snapshot.groups.values()), frozenset(cards)))


class Chaos:
    def __init__(self, cluster, wires, fronts, oracle, seed):
        """`wires` has each client's to etcd, the relays' first. `fronts` lead to the relays."""
        self.cluster, self.wires, self.fronts, self.oracle, self.seed = cluster, wires, fronts, oracle, seed
        self.newest = {}  # The revision that each watcher has reached in this history.
        self.random = random.Random(seed)
        self.report = Report()
        self.calm = Latest(False)
        self.workers, self.fleets = {}, []
        self.truth, self.known_up_to, self.unchecked = {}, 0, []

    def note(self, fleet, snapshot):
        if snapshot.revision < self.newest.get(fleet, 0):
            self.report.backwards.append((self.newest[fleet], snapshot.revision))
        if snapshot.status == "live" or fleet in self.newest:  # After a wipe, stale views are of the old history.
            self.newest[fleet] = snapshot.revision
        if snapshot.status == "live" and not any(each.unconfirmed for each in snapshot.verdicts()):
            self.unchecked.append((snapshot.revision, digest(snapshot)))

    async def check(self):
        """Join etcd from scratch at each new revision, and compare what the watchers have published."""
        due, self.unchecked = self.unchecked, []
        head = await self.oracle.attempt(lambda link: link.revision(b"v1/"), timeout=60)
        for revision in range(self.known_up_to + 1, head + 1):
            self.truth[revision] = digest(joined(await stored(self.oracle, revision)))
        self.known_up_to = head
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
            await to_thread.run_sync(self.cluster.ctl, "--command-timeout=30s", "compact", str(self.known_up_to))
        else:
            # The history must be read before it is destroyed, so clients are cut off first.
            self.on_each(self.wires, Wire.cut)
            await eventually(lambda: all(replica.view.current.status == "stale" for replica in RUNNING))
            await self.check()
            self.cluster.wipe()
            self.truth, self.known_up_to, self.newest = {}, 0, {}
            await to_thread.run_sync(self.cluster.start)
            self.on_each(self.wires, Wire.mend)

    @staticmethod
    def on_each(clients, action):
        for wires in clients:
            for wire in wires:
                action(wire)

    async def run(self, connections, sources, seconds):
        async with AsyncExitStack() as stack:
            for source in sources:
                self.fleets.append(fleet := await stack.enter_async_context(watch(source)))
                stack.enter_context(fleet._view.listening(partial(self.note, fleet)))
            tasks = await stack.enter_async_context(background())
            for number in range(REGISTRATIONS):
                tasks.start_soon(self.live, connections[number % REGISTRAR_CONNECTIONS], number)
            await eventually(lambda: len(self.workers) == REGISTRATIONS)
            end = anyio.current_time() + seconds
            while anyio.current_time() < end:
                for fault in self.random.sample(FAULTS, len(FAULTS)):
                    await self.strike(fault)
                    self.report.faults[fault] += 1
                    await anyio.sleep(self.random.uniform(0.5, 3))
                    await self.check()
                    if self.report.violations or self.report.backwards:
                        return
                self.report.resident_mib.append(round(resident_mib()))
            await self.settle()

    async def settle(self):
        self.calm.set(True)

        async def all_are_as_they_want():
            truth = joined(await stored(self.oracle))
            wanted = {me.name: me.lifecycle for me in self.workers.values()}
            return len(wanted) == REGISTRATIONS and {each.name: each.lifecycle for each in truth.verdicts()} == wanted

        await eventually(all_are_as_they_want, timeout=60)
        for fleet in self.fleets:
            await assert_converged(self.oracle, fleet)
        await self.check()


async def chaos(seconds, seed, version):
    with Cluster(version, size=3) as cluster, ExitStack() as wiring:
        clients = range(RELAYS + REGISTRAR_CONNECTIONS + WATCHERS)
        wires = [[wiring.enter_context(Wire(member.address)) for member in cluster.members] for _ in clients]
        async with AsyncExitStack() as stack:
            addresses = [",".join(wire.address for wire in each) for each in wires]
            relays = [await stack.enter_async_context(served(each)) for each in addresses[:RELAYS]]
            connections = [await stack.enter_async_context(connect(each)) for each in addresses[RELAYS:]]
            fronts = [wiring.enter_context(Wire(each.grpc)) for each in relays]
            balancer = wiring.enter_context(Wire(*(each.address for each in fronts)))
            routes = ",".join(each.address for each in fronts), balancer.address
            relayed = [await stack.enter_async_context(connect_relay(each)) for each in routes]
            run = Chaos(cluster, wires, fronts, await stack.enter_async_context(connect(cluster.endpoints)), seed)
            await run.run(connections, connections[-WATCHERS:] + relayed, seconds)
    return run.report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--etcd", choices=["3.4", "3.5"], default="3.5")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    print(report := anyio.run(chaos, arguments.seconds, arguments.seed, arguments.etcd))
    raise SystemExit(bool(report.violations or report.backwards))
