"""etcd loses a mark, and the worker's role, as in release 0.1.0, doesn't let it write one."""

from contextlib import AsyncExitStack, ExitStack, asynccontextmanager

import pytest

from rollbook.discovery import Credentials
from rollbook.discovery.etcd import Settings
from rollbook.discovery.format.holds import holds_of
from rollbook.watchers import cordon, prune_marks, taint, uncordon, watch
from rollbook.watchers.serve import serve
from tests.rig.cluster import Cluster
from tests.rig.records import joined, key, name, record, registered
from tests.rig.roles import PASSWORD, as_user, jwt_flag, readable, require_passwords
from tests.rig.timing import QUICK
from tests.rig.waiting import eventually, live_with, until
from tests.rig.wire import Wire

pytestmark = pytest.mark.slow

ROOT = f"--user=root:{PASSWORD}"


class Site:
    def __init__(self, cluster, wire, operator, me, fleet):
        self.cluster, self.wire, self.operator, self.me, self.fleet = cluster, wire, operator, me, fleet

    async def truth(self):
        return joined(await readable(self.operator)).get(name(1))

    async def holds(self, condition):
        """Wait until etcd's own records meet the condition."""

        async def is_met():
            return condition(await readable(self.operator))

        await eventually(is_met)


@asynccontextmanager
async def after_the_loss(tmp_path, fault, serving):
    """A worker that is cordoned and tainted, and has told etcd so again."""
    with Cluster(flags=["--bcrypt-cost=4", jwt_flag(tmp_path, "5m")]) as cluster, ExitStack() as wiring:
        wire, front = (wiring.enter_context(Wire(cluster.endpoints)) for _ in range(2))
        require_passwords(cluster)
        async with AsyncExitStack() as stack:
            theirs = await stack.enter_async_context(as_user(cluster, "worker", wire.address, timing=QUICK))
            operator = await stack.enter_async_context(as_user(cluster, "operator", front.address, timing=QUICK))
            process = await stack.enter_async_context(AsyncExitStack())
            me = await process.enter_async_context(registered(theirs, id=1, ttl=30))
            site = Site(cluster, wire, operator, me, await stack.enter_async_context(watch(operator)))
            site.stop = process.aclose
            if serving:
                credentials = Credentials(username="operator", password=PASSWORD)
                settings = Settings.resolve(front.address, credentials=credentials, timing=QUICK)
                await stack.enter_async_context(serve(settings, "127.0.0.1:0", "127.0.0.1:0"))
            cluster.ctl(ROOT, "snapshot", "save", cluster.home / "backup.db")
            await taint(operator, me.name, add={"theirs"})
            await cordon(operator, me.name, reason="ECC errors", force=True)
            await me.wait_for(lambda me: me.mark and me.mark.cordoned)
            await live_with(site.fleet, 0)
            seen = record(site.fleet)
            wire.cut(), front.cut()
            cluster.wipe() if fault == "wipe" else cluster.restore()
            cluster.start()
            if fault == "wipe":
                require_passwords(cluster)
            wire.mend(), front.mend()
            if serving:
                await site.holds(lambda now: key("marks", 1) in now and b"kept_mark" not in now[key("lifecycle", 1)])
            else:
                await site.holds(lambda now: b"kept_mark" in now.get(key("lifecycle", 1), b""))
            await until(site.fleet, lambda s: s.status == "live" and not any(w.unconfirmed for w in s.verdicts()))
            assert not any(each.workers for each in seen) and key("instances", 1) not in await readable(operator)
            yield site


each_loss = pytest.mark.parametrize("fault", ["wipe", "restore"])
with_and_without_serve = pytest.mark.parametrize("serving", [False, True])


@each_loss
@with_and_without_serve
async def test_the_mark_holds_and_can_be_edited_and_lifted(tmp_path, fault, serving):
    async with after_the_loss(tmp_path, fault, serving) as site:
        assert holds_of((await site.truth()).mark)["worker"].reason == "ECC errors"
        await taint(site.operator, name(1), add={"later"}, remove={"theirs"})
        await site.me.wait_for(lambda me: me.mark.taints == {"later"})
        assert (await site.truth()).reason == "ECC errors"
        await uncordon(site.operator, name(1))
        assert (await live_with(site.fleet, 1)).workers[name(1)].runtime_config.taints == {"later"}
        await site.holds(lambda now: b"kept_mark" not in now[key("lifecycle", 1)])
        await taint(site.operator, name(1), set=())
        await site.holds(lambda now: key("marks", 1) not in now)


@pytest.mark.parametrize("lifted", [False, True])
async def test_a_worker_that_stops_afterwards_leaves_the_mark_for_its_successor(tmp_path, lifted):
    async with after_the_loss(tmp_path, "wipe", False) as site:
        await site.stop()
        assert holds_of((await site.truth()).mark)["worker"].reason == "ECC errors"
        if lifted:
            await uncordon(site.operator, name(1))
            assert list(await readable(site.operator)) == [key("marks", 1)]
        async with as_user(site.cluster, "worker", timing=QUICK) as theirs, registered(theirs, id=1) as me:
            assert (me.mark.cordoned, me.mark.taints) == (not lifted, {"theirs"})
            assert (key("instances", 1) in await readable(site.operator)) == lifted


@each_loss
@with_and_without_serve
@pytest.mark.parametrize("expires", [False, True])
async def test_an_uncordon_that_the_worker_misses_afterwards_still_counts(tmp_path, fault, serving, expires):
    async with after_the_loss(tmp_path, fault, serving) as site:
        site.wire.cut()
        await uncordon(site.operator, name(1))
        if expires:
            for lease in site.cluster.ctl(ROOT, "lease", "list").splitlines()[1:]:
                site.cluster.ctl(ROOT, "lease", "revoke", lease)
            assert not any(each.changed for each in await prune_marks(site.operator))
        await taint(site.operator, name(1), set=())
        site.wire.mend()
        await site.me.wait_for(lambda me: me.status == "registered")
        await site.holds(lambda now: b"kept_mark" not in now.get(key("lifecycle", 1), b"kept_mark"))
        assert not (await live_with(site.fleet, 1)).workers[name(1)].taints
