import signal
import sys
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from functools import partial

import pytest

from rollbook.discovery import InvalidInput, Membership, Parallel
from rollbook.discovery._support.tasks import background, gather, task_group
from rollbook.watchers.ranks import MAX_PAYLOAD_BYTES, RankLost, RankTimeout, join_ranks
from rollbook.watchers.ranks.identity import Identity
from rollbook.watchers.ranks.peers import Peers
from rollbook.watchers.ranks.transport import call
from tests.rig.processes import Process, finish
from tests.rig.records import registered, stored
from tests.rig.waiting import eventually


@asynccontextmanager
async def rank_of(etcd, rank, size=None, parallel=None):
    async with registered(etcd, rank, group=Membership("g", rank, size, parallel)) as me, join_ranks(me) as ranks:
        yield ranks


@asynccontextmanager
async def assembled(etcd, size, parallel=None):
    async with AsyncExitStack() as stack:
        group = [await stack.enter_async_context(rank_of(etcd, rank, size, parallel)) for rank in range(size)]
        await gather(partial(ranks.rendezvous, 30) for ranks in group)
        yield group


async def test_the_rendezvous_names_who_is_missing_and_can_be_tried_again(etcd):
    async with rank_of(etcd, 0, 3) as leader, rank_of(etcd, 1, 3) as second:

        async def gives_up(ranks):
            with pytest.raises(RankTimeout, match="rank 2 did not come"):
                await ranks.rendezvous(1)

        await gather([partial(gives_up, leader), partial(gives_up, second)])
        assert leader.connected == second.connected == 2
        async with rank_of(etcd, 2, 3) as third:
            await gather(partial(ranks.rendezvous, 30) for ranks in (leader, second, third))
            assert await third.rendezvous() == [(rank, "127.0.0.1", f"http://worker-{rank}:8000") for rank in range(3)]
            assert leader.connected == third.connected == 3


async def test_the_barrier_is_reusable_and_outlasts_a_time_out(etcd):
    passed = []

    async def rounds(ranks):
        for number in range(50):
            passed.append(number)
            await ranks.barrier()

    async with assembled(etcd, 3) as group:
        with pytest.raises(RankTimeout):
            await group[1].barrier(0.05)
        with pytest.raises(RankTimeout, match=r"ranks? (1, )?2 of g at the barrier"):
            await group[0].barrier(0.05)
        await gather(partial(rounds, ranks) for ranks in group)
    assert passed == sorted(passed) and len(passed) == 150


async def test_every_rank_gets_every_message_once_and_in_order_even_without_etcd(cluster, etcd):
    sent, got, back = [str(number).encode() for number in range(300)], {}, []

    async def run(ranks):
        tasks, cache = ranks.channel("tasks", window=4), ranks.channel("cache")
        if ranks.rank == 0:
            for payload in sent:
                await tasks.send(payload)
            await cache.send(b"")
            await tasks.flush()
            back.extend([await tasks.receive() for _ in range(3)])
        else:
            got[ranks.rank] = [(await tasks.receive()).payload for _ in sent] + [(await cache.receive()).payload]
            await tasks.send(b"done")

    async with assembled(etcd, 4) as group:
        cluster.kill()
        await gather(partial(run, ranks) for ranks in group)
        cluster.start()
    assert got == {rank: [*sent, b""] for rank in (1, 2, 3)} and sorted(back) == [(rank, b"done") for rank in (1, 2, 3)]


async def test_the_window_holds_the_leader_back_and_a_time_out_loses_nothing(etcd):
    async with assembled(etcd, 3) as group:
        leader, quick, slow = (ranks.channel("tasks", window=2) for ranks in group)
        with pytest.raises(RankTimeout):
            await slow.receive(0.05)
        for payload in (b"1", b"2"):
            await leader.send(payload)
            await quick.receive()
        for blocked in (partial(leader.send, b"never"), leader.flush):
            with pytest.raises(RankTimeout, match="2 of g to read from 'tasks'"):
                await blocked(timeout=0.1)
        assert (await slow.receive()).payload == b"1"
        await leader.send(b"3")
        assert [(await slow.receive()).payload for _ in range(2)] == [b"2", b"3"]


async def test_each_data_parallel_group_has_its_own_channel(etcd):
    async with assembled(etcd, 4, Parallel(dp=2, tp=16, devices_per_node=8)) as group:
        channels = [ranks.channel("tasks", among=ranks.data_parallel_group) for ranks in group]
        await channels[0].send(b"first")
        await channels[2].send(b"second")
        assert [await channels[rank].receive() for rank in (1, 3)] == [(0, b"first"), (2, b"second")]


async def test_payloads_are_bytes_up_to_the_limit(etcd):
    async with assembled(etcd, 2) as group:
        leader, follower = (ranks.channel("tasks") for ranks in group)
        for refused in ("text", bytes(MAX_PAYLOAD_BYTES + 1)):
            with pytest.raises(InvalidInput):
                await leader.send(refused)
        await follower.send(bytes(MAX_PAYLOAD_BYTES))
        assert len((await leader.receive()).payload) == MAX_PAYLOAD_BYTES


async def test_only_members_can_connect_and_etcd_holds_no_secret(etcd):
    async with assembled(etcd, 2) as (leader, follower):
        contact, records = leader._roll[0], b"".join((await stored(etcd)).values())
        assert not await call(contact, Identity(), 1, "tasks", Peers("g").get("tasks", 0))
        impostor = {**contact, "address": follower._roll[1]["address"]}
        assert not await call(impostor, follower._identity, 1, "tasks", Peers("g").get("tasks", 0))
        assert follower._identity.token.encode() not in records and b"PRIVATE" not in records
        await gather([leader.barrier, follower.barrier])


async def test_a_leader_that_leaves_delivers_first_and_is_then_named(etcd):
    async def lead():
        async with rank_of(etcd, 0, 2) as ranks:
            await ranks.rendezvous()
            await ranks.channel("tasks").send(b"last")

    async with task_group() as tasks, rank_of(etcd, 1, 2) as ranks:
        tasks.start_soon(lead)
        await ranks.rendezvous()
        channel = ranks.channel("tasks")
        assert (await channel.receive()).payload == b"last"
        with pytest.raises(RankLost, match="rank 0 of g left"):
            await channel.receive()


@pytest.mark.parametrize(
    "victim, doing, how",
    [
        pytest.param(0, "barrier", signal.SIGKILL, marks=pytest.mark.slow),
        pytest.param(2, "barrier", signal.SIGKILL, marks=pytest.mark.slow),
        pytest.param(0, "stream", signal.SIGKILL, marks=pytest.mark.slow),
        (2, "stream", signal.SIGKILL),
        pytest.param(2, "barrier", signal.SIGSTOP, marks=pytest.mark.slow),
    ],
)
async def test_when_a_process_dies_every_waiter_names_it(cluster, victim, doing, how):
    with ExitStack() as stack:
        group = [
            stack.enter_context(Process(sys.executable, "tests/programs/rank.py", cluster.endpoints, rank, 4))
            for rank in range(4)
        ]
        for rank, process in enumerate(group):
            await process.says("assembled")
            if doing == "stream" or rank != victim:
                process.tell(doing)
        survivors = [process for rank, process in enumerate(group) if rank != victim]
        for process in survivors:
            await process.says("flowing" if doing == "stream" else "entering")
        group[victim].signal(how)
        for process in survivors:
            assert (await process.says("lost", timeout=40)).startswith(f"{victim} rank {victim} of g has died")
            assert await process.exits() == 0 and "Traceback" not in process.err


@pytest.mark.slow
async def test_the_example(cluster):
    result = await finish(Process(sys.executable, "examples/ranks.py", env={"ETCD_ENDPOINTS": cluster.endpoints}))
    assert result.out.count("was finished by ranks [1, 2, 3, 4]") == 3


async def test_a_rank_that_leaves_the_rendezvous_fails_it(etcd):
    async def lead():
        with pytest.raises(RankLost, match="rank 1 of g left"):
            await leader.rendezvous(30)

    async with rank_of(etcd, 0, 3) as leader, task_group() as tasks:
        tasks.start_soon(lead)
        async with rank_of(etcd, 1, 3) as early, background() as waiting:
            waiting.start_soon(early.rendezvous)
            await eventually(lambda: leader.connected == 2)
