"""Several relays, of which some are behind: a view never goes backwards, and never passes for live when it isn't."""

from contextlib import AsyncExitStack
from dataclasses import replace
from types import SimpleNamespace

import anyio
import pytest

from rollbook.discovery import Unreachable
from rollbook.watchers import Selector, connect_relay, cordon, watch
from rollbook.watchers.routing import broadcast, pool
from rollbook.watchers.serve import encoder
from rollbook.watchers.wire import discovery_pb2 as pb
from tests.rig.processes import run
from tests.rig.records import card, gone, name, record, worker, workers, write
from tests.rig.serving import served
from tests.rig.timing import QUICK
from tests.rig.waiting import eventually, live_with, until
from tests.rig.wire import Wire


@pytest.fixture
async def relays(cluster, etcd):
    """Two synced relays, each with a wire to etcd and a wire from its clients."""
    await write(etcd, workers([1, 2]))
    async with AsyncExitStack() as stack:
        pair = []
        for _ in range(2):
            upstream = stack.enter_context(Wire(cluster.endpoints))
            serving = await stack.enter_async_context(served(upstream.address, timing=QUICK))
            async with connect_relay(serving.grpc) as relay, watch(relay):
                pair.append(SimpleNamespace(upstream=upstream, front=stack.enter_context(Wire(serving.grpc))))
        yield pair


def both(relays, balanced, stack):
    addresses = [each.front.address for each in relays]
    return stack.enter_context(Wire(*addresses)).address if balanced else ",".join(addresses)


@pytest.mark.parametrize("balanced", [False, True], ids=["two addresses", "one balanced address"])
async def test_a_view_does_not_fall_back_to_a_relay_that_is_behind(etcd, relays, balanced):
    a, b = relays
    b.front.cut()
    async with AsyncExitStack() as stack:
        relay = await stack.enter_async_context(connect_relay(both(relays, balanced, stack), timing=QUICK))
        fleet = await stack.enter_async_context(watch(relay))
        pooled = await stack.enter_async_context(pool(fleet, lambda each: each.id))
        b.upstream.freeze()
        await cordon(etcd, "1")
        await write(etcd, worker(3, taints=["new"]))
        async with pooled.acquire(Selector(taints={"new"}), timeout=30) as ticket:
            newest, seen, tried = fleet.current, record(fleet), b.front.accepted
            b.front.mend()
            a.front.cut()
            await eventually(lambda: b.front.accepted > tried + 1)
            assert [each.status for each in seen] == ["stale"]
            b.upstream.mend()
            await live_with(fleet, 2)
        assert ticket.error is None
        assert all(each.revision >= newest.revision and not each.changes_since(newest) for each in seen)


async def test_a_relay_that_was_cut_off_does_not_bring_back_workers_that_the_client_saw_go(etcd, relays):
    """It finds most of them missing when it returns, and so holds them as after a wipe."""
    a, b = relays
    await write(etcd, workers([3, 4]))
    async with connect_relay(b.front.address) as relay, watch(relay) as fleet:
        await live_with(fleet, 4)
    for wire in (b.front, b.upstream):
        wire.cut()
    async with connect_relay(both(relays, False, None), timing=QUICK) as relay, watch(relay) as fleet:
        await write(etcd, gone(workers([2, 3, 4])))
        await live_with(fleet, 1)
        seen = record(fleet)
        a.front.cut()
        for wire in (b.front, b.upstream):
            wire.mend()
        await eventually(lambda: seen and seen[-1].status == "live")
        assert all(list(each.workers) == [name(1)] for each in seen)
        await write(etcd, worker(2))
        await live_with(fleet, 2)


async def test_behind_a_balancer_a_client_does_not_linger_with_each_stale_relay(etcd, relays):
    a, b = relays
    patient = replace(QUICK, heartbeat=60)
    with Wire(a.front.address) as balancer:
        async with connect_relay(balancer.address, timing=patient) as relay, watch(relay) as fleet:
            b.upstream.cut()
            await write(etcd, worker(3))
            await live_with(fleet, 3)
            seen = record(fleet)
            balancer.retarget(b.front.address, b.front.address, a.front.address)
            a.front.cut()
            a.front.mend()
            await eventually(lambda: [each.status for each in seen] == ["stale", "live"])


async def test_a_relay_proves_that_it_has_a_revision_that_no_event_showed_it(cluster, etcd, relays):
    written = await write(etcd, {b"elsewhere": b"1"})
    relays[0].front.cut()
    async with served(cluster.endpoints) as younger:
        with Wire(younger.grpc) as wire:
            async with connect_relay(f"{wire.address},{relays[0].front.address}", timing=QUICK) as relay:
                async with watch(relay) as fleet:
                    seen, revision = record(fleet), fleet.current.revision
                    wire.cut()
                    relays[0].front.mend()
                    await eventually(lambda: len(seen) == 2)
                    assert [(each.status, each.revision) for each in seen] == [("stale", revision), ("live", revision)]
                    assert fleet.applied_revision >= revision >= written


@pytest.mark.parametrize("where", [Selector(), Selector(model="llama")], ids=["all", "narrowed"])
async def test_a_relay_that_began_after_a_wipe_is_believed_and_the_workers_are_kept(cluster, etcd, relays, where):
    a, b = relays
    await write(etcd, card(1, taints=["later"]))
    with Wire(a.front.address) as wire:
        async with connect_relay(wire.address, timing=QUICK) as relay, watch(relay, None, where) as fleet:
            for each in (wire, a.upstream, b.upstream):
                each.cut()
            cluster.wipe()
            cluster.start()
            async with served(cluster.endpoints) as younger:
                wire.retarget(younger.grpc)
                wire.mend()
                held = await until(fleet, lambda s: s.revision == 1)
                assert held.status == "live" and [each.unconfirmed for each in held.workers.values()] == [True] * 2
                await write(etcd, workers([1, 2]))
                last = await live_with(fleet, 2)
                seen, tried = record(fleet), b.front.accepted
                wire.retarget(b.front.address)  # It has a higher revision, of the old history.
                wire.cut()
                wire.mend()
                await eventually(lambda: b.front.accepted > tried + 1)
                assert [(each.status, each.revision) for each in seen] == [("stale", last.revision)]


@pytest.mark.parametrize("balanced", [False, True], ids=["two addresses", "one balanced address"])
async def test_a_first_view_is_the_live_relays(etcd, relays, balanced):
    relays[1].upstream.freeze()
    await write(etcd, worker(3))
    async with AsyncExitStack() as stack:
        addresses = both(relays, balanced, stack)
        for _ in range(8):
            async with connect_relay(addresses, timeout=0.01) as relay, watch(relay) as fleet:
                assert (fleet.current.status, len(fleet.current.workers)) == ("live", 3)


async def test_with_only_stale_relays_commands_say_so_and_a_broadcast_fails(etcd, relays):
    a, b = relays
    a.upstream.cut()
    async with connect_relay(b.front.address) as relay, watch(relay) as fleet:
        await write(etcd, worker(3))
        await live_with(fleet, 3)
        b.upstream.cut()
        await until(fleet, lambda s: s.status == "stale")
        result = await broadcast(fleet, lambda _: anyio.sleep(0))
        assert not result.ok and not result.errors and "etcd" in result.stale
    env = {"ROLLBOOK_RELAY": f"{a.front.address},{b.front.address}"}
    listed = await run("ls", env=env)
    assert "3 routable" in listed.out and "stale" in listed.out and "the view is stale" in listed.err
    assert "may have been missed" in (await run("broadcast", "prod", "GET", "/", env=env, status=1)).err


async def test_a_client_that_gets_its_updates_late_says_stale(cluster, etcd):
    async with served(cluster.endpoints, timing=QUICK) as serving:
        with Wire(serving.grpc) as wire:
            async with (
                connect_relay(wire.address, timing=replace(QUICK, longest_lag=1)) as relay,
                watch(relay) as fleet,
            ):
                wire.throttle(20_000)
                dialled = wire.accepted
                for number in range(1, 40):
                    await write(etcd, worker(number, fields={"user_data": "x" * 2000}))
                    await anyio.sleep(0.005)  # So that they go as many small messages, and the link is never silent.
                assert "lags" in (await until(fleet, lambda s: s.status == "stale")).error
                wire.throttle(None)
                await live_with(fleet, 39)
                assert wire.accepted == dialled


async def test_a_first_view_is_live_though_its_list_took_long(cluster, etcd):
    await write(etcd, workers(range(1, 100), fields={"user_data": "x" * 10_000}))
    async with served(cluster.endpoints, timing=QUICK) as serving:
        with Wire(serving.grpc) as wire:
            wire.throttle(600_000)
            async with connect_relay(wire.address, timing=replace(QUICK, ping_timeout=30, longest_lag=1)) as relay:
                async with watch(relay) as fleet:
                    assert fleet.current.status == "live"


async def test_an_entry_that_the_client_cannot_read_spoils_no_other(cluster, etcd, monkeypatch):
    """No released relay sends one, so this one's encoder stands in for a later one's."""
    encode = encoder.entry_update

    def from_the_future(entry):
        return encode(entry) if entry.id != "2" else pb.Update(workers=[pb.Worker(name=name(2), card_json="{}")])

    monkeypatch.setattr(encoder, "entry_update", from_the_future)
    await write(etcd, workers([1, 2]))
    async with served(cluster.endpoints) as serving, connect_relay(serving.grpc) as relay, watch(relay) as fleet:
        assert list(fleet.current.workers) == [name(1)] and "can't" in fleet.current.excluded[name(2)].reason


@pytest.mark.parametrize("scheme", ["https", "HTTPS", "Https"])
async def test_an_https_address_never_sends_the_token_in_the_clear(scheme):
    heard = bytearray()

    async def listen(stream):
        async with stream:
            heard.extend(await stream.receive())

    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener, anyio.create_task_group() as tasks:
        tasks.start_soon(listener.serve, listen)
        address = f"{scheme}://127.0.0.1:{listener.extra(anyio.abc.SocketAttribute.local_port)}"
        with pytest.raises(Unreachable):
            async with connect_relay(address, token="t" * 16, timeout=0.01) as relay, watch(relay):
                pass
        tasks.cancel_scope.cancel()
    assert heard.startswith(b"\x16\x03")  # A TLS handshake.
