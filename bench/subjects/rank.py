"""A leader, or one of its four readers, in lock-step. It reports the median time of a round."""

import asyncio
import statistics
import sys
import threading
import time
from itertools import pairwise
from multiprocessing.managers import AcquirerProxy, BaseManager, ListProxy

import grpc
from protocol import report

from rollbook.discovery import Membership, connect, register
from rollbook.watchers import sync
from rollbook.watchers.ranks import join_ranks
from rollbook.watchers.ranks import sync as sync_ranks

kind, rank, port = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
READERS, ROUNDS, PAYLOAD = 4, 1000, bytes(1024)
place = Membership(kind, rank, READERS + 1, headless=True)
stamps = []


async def with_async():
    async with connect() as etcd, register(etcd, "a.b.c", None, group=place) as me, join_ranks(me) as ranks:
        await ranks.rendezvous()
        channel = ranks.channel("tasks")
        for _ in range(ROUNDS):
            await (channel.receive() if rank else channel.send(PAYLOAD))
            stamps.append(time.perf_counter())
        await ranks.barrier()


def with_sync():
    with (
        sync.connect() as etcd,
        sync.register(etcd, "a.b.c", None, group=place) as me,
        sync_ranks.join_ranks(me) as ranks,
    ):
        ranks.rendezvous()
        channel = ranks.channel("tasks")
        for _ in range(ROUNDS):
            channel.receive() if rank else channel.send(PAYLOAD)
            stamps.append(time.perf_counter())
        ranks.barrier()


def with_manager():
    """A batch and a flag for each reader, under a lock, polled each millisecond.

    The plain queue sums the flags through their proxy, one call for each, as FastDeploy's does. The lean one
    fetches them in one call.
    """
    batch, unread, lock = [], [False] * READERS, threading.Lock()
    BaseManager.register("batch", lambda: batch, ListProxy)
    BaseManager.register("unread", lambda: unread, ListProxy)
    BaseManager.register("lock", lambda: lock, AcquirerProxy)
    manager = BaseManager(("127.0.0.1", port), b"bench")
    if rank:
        manager.connect()
    else:
        manager.start()
        report("listening")
    shared_batch, flags, shared_lock = manager.batch(), manager.unread(), manager.lock()
    for _ in range(ROUNDS):
        while True:
            with shared_lock:
                waiting = sum(flags) if kind == "plain" else rank or sum(flags[:])
                if rank and waiting and flags[rank - 1]:
                    assert shared_batch[0] == PAYLOAD
                    flags[rank - 1] = False
                    break
                if not rank and not waiting:
                    shared_batch[:], flags[:] = [PAYLOAD], [True] * READERS
                    break
            time.sleep(0.001)
        stamps.append(time.perf_counter())
    if not rank:
        while any(flags[:]):
            time.sleep(0.1)
        manager.shutdown()


async def with_bare_grpc():
    streams, everyone = [], asyncio.Event()

    async def connected(_, context):
        streams.append(context)
        if len(streams) == READERS:
            everyone.set()
        await asyncio.Event().wait()

    if rank:
        stream = grpc.aio.insecure_channel(f"127.0.0.1:{port}").stream_stream("/Bare/Connect")()
        while await stream.read():
            await stream.write(b"R")
    server = grpc.aio.server()
    handlers = {"Connect": grpc.stream_stream_rpc_method_handler(connected)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Bare", handlers)])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    report("listening")
    await everyone.wait()
    for _ in range(ROUNDS):
        await asyncio.gather(*(stream.write(PAYLOAD) for stream in streams))
        await asyncio.gather(*(stream.read() for stream in streams))
        stamps.append(time.perf_counter())
    finish()
    await asyncio.Event().wait()


def finish():
    report("done", round_ms=statistics.median(b - a for a, b in pairwise(stamps)) * 1e3)


if kind in ("async", "bare"):
    asyncio.run(with_async() if kind == "async" else with_bare_grpc())
else:
    with_sync() if kind == "sync" else with_manager()
finish()
