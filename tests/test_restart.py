import signal
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import anyio
import pytest

from rollbook.discovery import InvalidInput, Membership, RollbookError, register
from rollbook.discovery._support.tasks import background, gather
from rollbook.discovery.sidecar.config import worker_spec
from rollbook.discovery.sidecar.engines.client import NotReady
from rollbook.discovery.sidecar.monitor import Monitor
from rollbook.discovery.sidecar.probes import probe_for
from rollbook.watchers import Unproved, WouldEmpty, announce, cordon, restart, watch
from tests.rig.draining import idle_worker
from tests.rig.ports import free_port
from tests.rig.processes import rollbook, run
from tests.rig.records import CARD, ENDPOINT, record, registered
from tests.rig.sidecars import sidecar
from tests.rig.traffic import traffic
from tests.rig.waiting import eventually, live_with


class Fleet:
    """Workers that restart when the command has logged their name, unless they are stuck."""

    def __init__(self, log):
        self.log, self.command = log, f'echo "$ROLLBOOK_WORKER" >> {log}'
        self.workers, self.stuck = [], set()
        log.touch()

    @property
    def commanded(self):
        return self.log.read_text().split()

    async def obey(self, me):
        done = 0
        while True:
            await eventually(lambda done=done: self.commanded.count(me.name) > done, None)
            await me.update(state="starting", restarted=True)
            await eventually(lambda: me.name not in self.stuck, None)
            await me.resume()
            done += 1


@pytest.fixture
def fleet_of(etcd, tmp_path):
    @asynccontextmanager
    async def start(count, group=lambda _: None):
        fleet = Fleet(tmp_path / "log")
        async with AsyncExitStack() as stack:
            fleet.watch = await stack.enter_async_context(watch(etcd))
            await stack.enter_async_context(announce(fleet.watch))
            for number in range(count):
                worker = idle_worker(etcd, number, id=number + 1, group=group(number))
                fleet.workers.append(await stack.enter_async_context(worker))
            await live_with(fleet.watch, count)
            fleet.names, fleet.history = [me.name for me in fleet.workers], record(fleet.watch)
            async with background() as tasks:
                for me in fleet.workers:
                    tasks.start_soon(fleet.obey, me)
                yield fleet

    return start


def fewest(fleet):
    return min(len(each.workers) for each in fleet.history)


@pytest.mark.parametrize(("at_once", "left"), [(1, 3), (2, 2), (9, 1)])
async def test_a_rollout_keeps_to_its_limit_and_to_the_budget(cluster, etcd, fleet_of, at_once, left):
    async with fleet_of(4) as fleet:
        steps = await restart(etcd, scope="prod", command=fleet.command, max_unavailable=at_once)
        assert sorted(steps) == [(name, "done", "") for name in fleet.names]
        assert sorted(fleet.commanded) == fleet.names and fewest(fleet) >= left
        assert cluster.keys("v1/marks/") == [] and not any("echo" in str(each.excluded) for each in fleet.history)


@pytest.mark.parametrize(("same", "force"), [(True, False), (False, False), (True, True)])
async def test_two_at_once_stay_within_the_budget(cluster, etcd, fleet_of, same, force):
    async with fleet_of(2) as fleet:
        commands = fleet.command, fleet.command + " # again" * (not same)
        await gather(partial(restart, etcd, scope="prod", command=each, force=force) for each in commands)
        assert sorted(fleet.commanded) == sorted(fleet.names * (1 if same else 2)) and fewest(fleet) == 1
        assert cluster.keys("v1/marks/") == []


async def test_a_group_goes_as_one(etcd, fleet_of):
    async with fleet_of(4, lambda number: Membership(name=f"g{number // 2}", rank=number % 2, size=2)) as fleet:
        (step,) = await restart(etcd, fleet.names[3], command=fleet.command)
        assert step.worker.endswith(":g1") and sorted(fleet.commanded) == fleet.names[2:]


async def test_it_stops_at_a_worker_that_does_not_come_back_and_carries_on_later(cluster, etcd, fleet_of):
    async with fleet_of(3) as fleet:
        fleet.stuck, steps = {fleet.names[1]}, []
        async with background() as tasks:
            tasks.start_soon(partial(restart, etcd, scope="prod", command=fleet.command, progress=steps.append))
            await eventually(lambda: steps and steps[-1].worker == fleet.names[1] and "is starting" in steps[-1].note)
        assert steps[-1].stage == "held" and "--hold restart" in steps[-1].note
        with pytest.raises(RollbookError, match=r"still returning after 0.5 s: .* is starting"):
            await restart(etcd, scope="prod", command=fleet.command, timeout=0.5)
        fleet.stuck.clear()
        steps = await restart(etcd, scope="prod", command=fleet.command)
        assert [each.stage for each in sorted(steps)] == ["skipped", "done", "done"]
        assert fleet.commanded == fleet.names and cluster.keys("v1/marks/") == []


async def test_a_command_that_fails_leaves_its_worker_held_and_the_others_alone(etcd, fleet_of):
    async with fleet_of(3) as fleet:
        with pytest.raises(RollbookError, match="exited with status 3"):
            await restart(etcd, scope="prod", command="exit 3")
        assert fewest(fleet) == 2 and list(fleet.watch.current.excluded[fleet.names[0]].mark.holds) == ["restart"]


async def test_another_command_that_fails_too_leaves_a_half_done_worker_held(etcd, fleet_of):
    async with fleet_of(2) as fleet, announce(fleet.watch) as router:
        steps, first = [], fleet.watch.current.workers[fleet.names[0]]
        with pytest.raises(RollbookError, match="exited with status 3"):
            await restart(etcd, scope="prod", command="exit 3", restarts=False)
        assert len(await restart(etcd, scope="prod", command="true", dry_run=True)) == 2
        with router.request(first), pytest.raises(RollbookError, match="draining"):
            await restart(etcd, scope="prod", command="true", restarts=False, timeout=0.2, progress=steps.append)
        assert steps[-1][:2] == (fleet.names[0], "held")


async def test_a_crash_during_the_drain_does_not_pass_for_the_restart(etcd, fleet_of):
    async with fleet_of(2) as fleet, announce(fleet.watch) as router, background() as tasks:
        steps, me = [], fleet.workers[0]
        with router.request(fleet.watch.current.workers[me.name]):
            tasks.start_soon(partial(restart, etcd, me.name, command="true", progress=steps.append))
            await eventually(lambda: steps and "has a request there" in steps[-1].note)
            await me.update(restarted=True)
        await eventually(lambda: steps[-1].stage in ("returning", "done"))
        assert steps[-1].note == f"{me.name} has not restarted"


async def test_it_lifts_only_its_own_hold(etcd, fleet_of):
    async with fleet_of(2) as fleet:
        await cordon(etcd, fleet.names[0], reason="fan")
        await restart(etcd, fleet.names[0], command=fleet.command)
        await fleet.workers[0].wait_for(lambda me: list(me.mark.holds) == ["worker"], 30)


async def test_without_proof_nothing_is_restarted(cluster, etcd, tmp_path):
    options = {"command": f"touch {tmp_path}/ran", "restarts": False, "force": True}
    async with registered(etcd) as me:
        with pytest.raises(Unproved, match="doesn't report"):
            await restart(etcd, me.id, **options)
        assert not list(tmp_path.iterdir()) and cluster.keys("v1/marks/") == []
        await restart(etcd, me.id, allow_unproved=True, **options)
        assert (tmp_path / "ran").exists()


async def test_what_is_bound_to_fail_is_refused_first(cluster, etcd, fleet_of):
    async with fleet_of(1) as fleet:
        before = cluster.revision()
        with pytest.raises(InvalidInput, match="takes --exec"):
            await restart(etcd, scope="prod")
        for dry_run in (True, False):
            with pytest.raises(WouldEmpty):
                await restart(etcd, scope="prod", command=fleet.command, dry_run=dry_run)
        steps = await restart(etcd, scope="prod", command=fleet.command, dry_run=True, force=True)
        assert [each.stage for each in steps] == ["planned"] and cluster.revision() == before and not fleet.commanded


async def test_what_a_worker_says_stays_text(etcd, tmp_path):
    async with register(etcd, "a $(touch b).c.d", CARD, url="http://[::1]:8000") as me:
        command = f'cd {tmp_path}; echo "$ROLLBOOK_WORKER|$ROLLBOOK_WORKER_URL|$ROLLBOOK_WORKER_HOST" > out'
        await restart(etcd, me.id, command=command, restarts=False, force=True, allow_unproved=True)
    assert [each.read_text() for each in tmp_path.iterdir()] == [f"{me.name}|http://[::1]:8000|::1\n"]


async def test_a_worker_may_come_back_under_a_new_name(cluster, etcd, fleet_of, tmp_path):
    async def be_replaced():
        async with idle_worker(etcd, 7):
            await eventually((tmp_path / "ran").exists)
        async with registered(etcd, 8):
            await anyio.sleep_forever()

    async with fleet_of(1) as fleet, background() as tasks:
        tasks.start_soon(be_replaced)
        await live_with(fleet.watch, 2)
        (step,) = await restart(etcd, "http://worker-7:8000", command=f"touch {tmp_path}/ran")
        assert step.stage == "done" and cluster.keys("v1/marks/") == []


@pytest.mark.parametrize("is_replaced", [True, False])
async def test_a_worker_may_be_replaced_or_go_for_good_between_two_runs(cluster, etcd, fleet_of, is_replaced):
    async with fleet_of(2) as fleet, AsyncExitStack() as stack:
        options = {"scope": "prod", "command": f'{fleet.command}; [ "$ROLLBOOK_WORKER_HOST" != worker-7 ]'}
        async with idle_worker(etcd, 7, id=7) as old:
            await cordon(etcd, old.name)  # So that it goes first.
            with pytest.raises(RollbookError, match="exited with status 1"):
                await restart(etcd, **options)
        if is_replaced:
            await stack.enter_async_context(idle_worker(etcd, 8))
        await restart(etcd, from_start=not is_replaced, timeout=10, **options)
        assert fleet.commanded == [old.name, *fleet.names]


async def test_a_worker_that_leaves_before_its_turn_holds_no_other_up(etcd, fleet_of):
    async def leave_early():
        async with idle_worker(etcd, 7, id=0x10):  # Second by name.
            await eventually(lambda: fleet.commanded)
        await eventually(lambda: len(list(fleet.watch.current.verdicts())) == 2)
        fleet.stuck.clear()

    async with fleet_of(2) as fleet, background() as tasks:
        fleet.stuck = {fleet.names[0]}
        tasks.start_soon(leave_early)
        await live_with(fleet.watch, 3)
        steps = await restart(etcd, scope="prod", command=fleet.command)
        assert [each.stage for each in steps] == ["done", "unsure", "done"]


async def test_a_sidecar_restarts_the_engine_that_it_launched(cluster, etcd, tmp_path):
    port = free_port()
    command = [sys.executable, "-S", "tests/programs/slow_engine.py", str(port), "threads"]
    async with traffic(cluster.endpoints) as clients, sidecar(etcd, f"http://127.0.0.1:{port}", command=command):
        (before,) = (await live_with(clients.fleet, 1)).workers.values()
        request = await clients.send({"until": str(tmp_path / "gate")})

        def release(step):
            if "has a request there" in step.note:
                (tmp_path / "gate").touch()

        await restart(etcd, before.name, force=True, progress=release)
        assert await request.result() == "whole"
        assert (await live_with(clients.fleet, 1)).workers[before.name].incarnation != before.incarnation

        steps = []
        await restart(etcd, before.name, force=True, progress=steps.append)
        assert not any("unhealthy" in step.note for step in steps)  # A second restart is not taken for a crash loop.


@pytest.mark.parametrize("counts", [True, False])
async def test_a_headless_member_restarts_at_once_and_so_only_on_proof(etcd, counts):
    def place(rank):
        return {"name": "g", "rank": rank, "size": 2, "headless": bool(rank)}

    member = sidecar(etcd, "", endpoint=ENDPOINT, group=place(1), command=["sleep", "600"], drain_timeout=600)
    leader = (idle_worker if counts else registered)(etcd, group=Membership(**place(0)))
    async with watch(etcd) as fleet, member, leader as me, background() as tasks:
        await me.update(restartable=True)
        await live_with(fleet, 1)
        if counts:
            tasks.start_soon(partial(restart, etcd, me.name, force=True))
            await me.wait_for(lambda me: me.mark and me.mark.restart, 30)
            await me.update(restarted=True)
            await me.wait_for(lambda me: not me.mark, 30)
        else:
            with pytest.raises(Unproved):
                await restart(etcd, me.name, force=True)


@pytest.mark.slow
async def test_ctrl_c_names_the_hold_that_it_leaves(cluster, fleet_of):
    async with fleet_of(2) as fleet:
        fleet.stuck = {fleet.names[1]}
        arguments = "restart", "--scope", "prod", "--exec", fleet.command
        with rollbook(*arguments, etcd=cluster.endpoints) as process:
            await process.says(f"{fleet.names[1]}: returning; it is starting")
            process.signal(signal.SIGINT)
            assert await process.exits() == 130 and f"{fleet.names[1]}: stays cordoned" in process.out
        fleet.stuck.clear()
        assert "skipped" in (await run(*arguments, etcd=cluster.endpoints)).out
        assert fleet.commanded == fleet.names and cluster.keys("v1/marks/") == []


async def test_a_late_verdict_on_the_old_engine_spares_the_new_one(monkeypatch):
    async def restart_meanwhile(**_):
        for news in ("exited", "launched", "ok"):
            monitor.observe(news)
        return 0

    spec = worker_spec({"url": "http://127.0.0.1:1"})
    probe = probe_for(spec, spec.url)
    monitor = Monitor(spec, spec.url, probe)
    monitor.observe("ok")
    monkeypatch.setattr(monitor, "_open_connections", restart_meanwhile)
    await monitor._fail(NotReady("dead", "refused"))
    assert monitor.standing.state == "ready"
