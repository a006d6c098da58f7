"""Through a real `etcd grpc-proxy`, which numbers watches itself, and answers renewals by its own schedule."""

from contextlib import AsyncExitStack

import anyio
import pytest

from rollbook.discovery import connect
from rollbook.discovery.etcd.leases import LeaseRenewer
from rollbook.watchers import cordon, uncordon, watch
from tests.rig.records import registered, stored, write
from tests.rig.timing import QUICK
from tests.rig.waiting import eventually, live_with


@pytest.fixture
def proxy(cluster):
    with cluster.grpc_proxy() as address:
        yield address


async def test_each_workers_keys_are_put_back_and_its_cordon_is_noticed(etcd, proxy):
    async with connect(proxy, timing=QUICK) as proxied, watch(proxied) as fleet, registered(proxied, 1) as first:
        async with registered(proxied, 2):
            pass  # So that some watch ids have come and gone.
        async with registered(proxied, 3, adapters=map(str, range(200))) as last:
            whole = await stored(etcd)

            async def repaired():
                return await stored(etcd) == whole

            for key in sorted(whole)[:4] * 2:  # A new watch's first read may hide a fault once.
                await write(etcd, {key: None})
                await eventually(repaired, 5)
            await cordon(proxied, last.name)
            await last.wait_for(lambda me: me.mark and me.mark.cordoned)
            assert list((await live_with(fleet, 1)).workers) == [first.name] and first.mark is None
            await uncordon(proxied, last.name)
            await live_with(fleet, 2)
        await live_with(fleet, 1)


async def test_only_the_lost_lease_is_replaced(cluster, proxy, caplog):
    async with connect(proxy, timing=QUICK) as proxied, AsyncExitStack() as stack:
        for number in range(20):
            await stack.enter_async_context(registered(proxied, number, ttl=6))
        link, (lost, *kept) = await proxied.link(), cluster.leases()
        cluster.ctl("lease", "revoke", lost)
        await eventually(lambda: len(cluster.keys()) == 60)
        assert set(kept) < set(cluster.leases()) and caplog.text.count("lost its lease") == 1
        assert link.error is None


async def test_a_renewals_reply_is_taken_for_the_lease_that_it_names(proxy):
    async with connect(proxy, timing=QUICK) as proxied, proxied.services.share(LeaseRenewer, proxied) as renewer:
        link, lost = await proxied.link(), []
        leases = [await renewer.grant(link, 1, lost.append) for _ in range(30)]
        for lease in (revoked := leases[::3]):
            await link.revoke(lease.id)
        await eventually(lambda: len(lost) >= len(revoked))
        assert {lease.id for lease in lost} == {lease.id for lease in revoked}


@pytest.mark.slow
async def test_the_link_holds_while_the_proxys_schedule_drifts_from_ours(cluster, proxy):
    async with connect(proxy) as proxied, registered(proxied, 1, ttl=5), registered(proxied, 2):
        link, leases = await proxied.link(), set(cluster.leases())
        await anyio.sleep(20)  # Time itself is under test.
        assert link.error is None and set(cluster.leases()) == leases
