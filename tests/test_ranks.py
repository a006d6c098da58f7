import asyncio
import os
import random
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing, contextmanager
from functools import partial

import pytest

from rollbook.discovery import Closed, InvalidInput, Membership, Parallel
from rollbook.discovery._support.tasks import background, gather, task_group
from rollbook.watchers import sync
from rollbook.watchers.ranks import MAX_PAYLOAD_BYTES, RankLost, RankTimeout, join_ranks, rendezvous
from rollbook.watchers.ranks import sync as blocking
from rollbook.watchers.ranks.identity import SERVER_NAME, Identity, client_context
from rollbook.watchers.ranks.stream import frame
from rollbook.watchers.ranks.transport import call
from tests.rig.processes import Process, children, finish, is_alive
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


@asynccontextmanager
async def processes(cluster, size, silence):
    with ExitStack() as stack:
        command, env = (sys.executable, "tests/programs/rank.py", cluster.endpoints), {"SILENCE": str(silence)}
        group = [stack.enter_context(Process(*command, rank, size, env=env)) for rank in range(size)]
        for process in group:
            await process.says("assembled")
        yield group


@contextmanager
def blocking_pair(cluster):
    """Two blocking ranks, each with its own connection, and threads to call them from."""
    with ThreadPoolExecutor(8) as threads, ExitStack() as stack:
        pair = []
        for rank in range(2):
            etcd = stack.enter_context(sync.connect(cluster.endpoints))
            me = stack.enter_context(sync.register(etcd, "a.b.c", None, group=Membership("g", rank, 2, headless=True)))
            pair.append(stack.enter_context(blocking.join_ranks(me)))
        list(threads.map(lambda ranks: ranks.rendezvous(30), pair))
        yield *pair, threads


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
        contact, records = leader._rendezvous.contacts[0], b"".join((await stored(etcd)).values())
        assert not await call(contact, Identity(), 1, "tasks")
        impostor = {**contact, "address": follower._rendezvous.contacts[1]["address"]}
        assert not await call(impostor, follower._identity, 1, "tasks")
        assert follower._identity.token.encode() not in records and b"PRIVATE" not in records
        await gather([leader.barrier, follower.barrier])


@pytest.mark.parametrize("hello", [b"GET / HTTP/1.0", b'{"a":' + b"[" * 1000], ids=["text", "nested"])
async def test_a_hello_that_is_malformed_is_hung_up_on(etcd, hello):
    async with assembled(etcd, 2) as (leader, follower):
        contact = leader._rendezvous.contacts[0]
        reader, writer = await asyncio.open_connection(
            *contact["address"].split(":"), ssl=client_context(contact), server_hostname=SERVER_NAME
        )
        with closing(writer):
            writer.write(hello)
            assert await reader.read() == b""
        await gather([leader.barrier, follower.barrier])


def test_an_alarm_that_strikes_a_write_is_not_taken_for_a_broken_socket(cluster):
    def alarm(_):
        del sock.send
        raise TimeoutError("as from a signal's handler")

    with blocking_pair(cluster) as (leader, follower, _):
        sender, reader = leader.channel("tasks"), follower.channel("tasks")
        sender.send(b"first")
        reader.receive()
        (sock := sender._exchange._others[0].stream._socket).send = alarm
        with pytest.raises(TimeoutError, match="handler"):
            sender.send(b"second")
        with pytest.raises(RankLost):
            reader.receive()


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
        pytest.param(0, "stream", signal.SIGSTOP, marks=pytest.mark.slow),
    ],
)
async def test_when_a_process_dies_every_waiter_names_it(cluster, victim, doing, how):
    async with processes(cluster, 4, silence=3 if how == signal.SIGSTOP else 600) as group:
        for rank, process in enumerate(group):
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
async def test_ranks_that_hold_the_gil_for_long_are_not_lost(cluster):
    async with processes(cluster, 3, silence=3) as group:
        for process in group[:2]:
            process.tell("hold the GIL")
        for process in group:
            process.tell("barrier")
        for process in group:
            await process.says("passed")


@pytest.mark.slow
async def test_a_forked_child_does_not_hide_a_death_and_the_heartbeats_end(cluster):
    async with processes(cluster, 2, silence=600) as (leader, member):
        (sender,) = children(member.pid)
        member.tell("fork")
        child = int(await member.says("forked as"))
        try:
            leader.tell("barrier")
            member.signal(signal.SIGKILL)
            assert (await leader.says("lost", timeout=20)).startswith("1 rank 1 of g has died")
            await eventually(lambda: not is_alive(sender))
        finally:
            os.kill(child, signal.SIGKILL)


async def test_a_cancelled_call_loses_and_repeats_nothing(etcd):
    chance = random.Random(0)
    sent = [chance.randbytes(size) for size in (0, 1, 16_378, 16_379, 16_380, 32_763, 300_000) * 6]

    async def despite_cancellations(operation):
        while True:
            task = asyncio.ensure_future(operation())
            for _ in range(chance.randrange(6)):
                await asyncio.sleep(0)
            if not task.cancel():
                return task.result()

    async def send_all():
        for payload in sent:
            await despite_cancellations(partial(leader.send, payload))

    async with assembled(etcd, 2) as group, task_group() as tasks:
        leader, follower = (ranks.channel("tasks") for ranks in group)
        tasks.start_soon(send_all)
        assert [(await despite_cancellations(follower.receive)).payload for _ in sent] == sent


@pytest.mark.parametrize("data", [b"D", b"D\xff\xff\xff\xff", frame(b"D", b"1") + b"2", frame(b"L", b"nobody")])
async def test_a_malformed_frame_is_a_lost_rank(etcd, data):
    async with assembled(etcd, 2) as (leader, follower):
        follower._control[0].stream.write(data)
        with pytest.raises(RankLost, match="rank 1 of g sent a frame that is malformed"):
            await leader.barrier()


async def test_a_rank_of_another_version_is_named(etcd, monkeypatch):
    monkeypatch.setattr(rendezvous, "_LEFTOVERS_LAST", 0.05)
    as_released = {"address": "127.0.0.1:1", "certificate": "", "token_sha256": ""}
    async with registered(etcd, 0, group=Membership("g", 0, 2, contact=as_released)), rank_of(etcd, 1, 2) as ranks:
        with pytest.raises(RankLost, match="rank 0 of g runs a version of rollbook that this one can't talk to"):
            await ranks.rendezvous(30)


async def test_a_port_that_is_taken_is_named(etcd):
    async with registered(etcd, 0, group=Membership("g", 0, 2)) as me:
        with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InvalidInput, match="it is in use"):
            async with join_ranks(me, port=taken.getsockname()[1]):
                pass


def test_threads_share_a_blocking_rank_and_are_woken_when_it_leaves(cluster):
    sent = [str(number).encode() for number in range(200)]
    with blocking_pair(cluster) as (leader, follower, threads):
        ends = [(leader.channel(name), follower.channel(name)) for name in "abc"]
        stuck = threads.submit(ends.pop()[1].receive)
        sending = [threads.submit(list, map(sender.send, sent)) for sender, _ in ends]
        got = [threads.submit(lambda end: [end.receive().payload for _ in sent], reader) for _, reader in ends]
        assert [each.result(30) for each in got] == [sent, sent] and all(each.result(30) for each in sending)
        list(threads.map(blocking.Ranks.barrier, (leader, follower)))
        with pytest.raises(RankTimeout):
            ends[0][1].receive(0)
    assert isinstance(stuck.exception(), Closed)


async def test_a_blocking_rank_finishes_a_large_write_while_its_caller_is_away(cluster):
    with blocking_pair(cluster) as (leader, follower, _):
        sender, reader = leader.channel("tasks"), follower.channel("tasks")
        sender.send(b"first")
        reader.receive()
        sender.send(payload := bytearray(16 << 20))
        payload[-1] = 1
        await eventually(lambda: reader.pending)
        assert reader.receive() == (0, bytes(16 << 20))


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
