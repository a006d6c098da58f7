"""A leader, or some of its readers, in lock-step. The leader reports the median time of a round."""

import asyncio
import socket
import ssl
import statistics
import sys
import threading
import time
from itertools import pairwise
from multiprocessing.managers import AcquirerProxy, BaseManager, ListProxy

from protocol import report

from rollbook.discovery import Membership, connect, register
from rollbook.watchers import sync
from rollbook.watchers.ranks import join_ranks
from rollbook.watchers.ranks import sync as sync_ranks
from rollbook.watchers.ranks.identity import Identity

kind, (port, READERS, ROUNDS, size, *own_ranks) = sys.argv[1], map(int, sys.argv[2:])
rank, PAYLOAD = own_ranks[0], bytes(size)
stamps = []


def place(rank):
    return Membership(f"g{port}", rank, READERS + 1, headless=True)


async def with_async():
    async def take_part(rank):
        async with register(etcd, f"a.b.c{port}", None, group=place(rank)) as me, join_ranks(me) as ranks:
            await ranks.rendezvous()
            channel = ranks.channel("tasks")
            for _ in range(ROUNDS):
                await (channel.receive() if rank else channel.send(PAYLOAD))
                stamps.append(time.perf_counter())
            await ranks.barrier()

    async with connect() as etcd:
        await asyncio.gather(*map(take_part, own_ranks))


def with_sync():
    with (
        sync.connect() as etcd,
        sync.register(etcd, f"a.b.c{port}", None, group=place(rank)) as me,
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


def with_bare_tls():
    """Blocking sockets, with no frames, time-outs or event loop. A reader answers with one byte."""
    if rank:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        leaders = [context.wrap_socket(undelayed(socket.create_connection(("127.0.0.1", port)))) for _ in own_ranks]
        files = [leader.makefile("rb") for leader in leaders]
        for _ in range(ROUNDS):
            for leader, file in zip(leaders, files, strict=True):
                file.read(size)
                leader.send(b"R")
        return
    listener, context = socket.create_server(("127.0.0.1", port)), Identity().server_context
    report("listening")
    readers = [context.wrap_socket(undelayed(listener.accept()[0]), server_side=True) for _ in range(READERS)]
    for _ in range(ROUNDS):
        for reader in readers:
            reader.sendall(PAYLOAD)
        for reader in readers:
            reader.recv(1)
        stamps.append(time.perf_counter())


def undelayed(sock):
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


if kind == "async":
    asyncio.run(with_async())
else:
    {"sync": with_sync, "bare": with_bare_tls}.get(kind, with_manager)()
if not rank:
    report("done", round_ms=statistics.median(b - a for a, b in pairwise(stamps)) * 1e3)
