"""Forks before, while and after it is connected. Each child tries each way to connect, and says how that went."""

import asyncio
import os
import signal
import sys

from rollbook.discovery import Membership, ModelCard, RollbookError, connect, register
from rollbook.watchers import sync
from rollbook.watchers.ranks import join_ranks

ETCD, RELAY = sys.argv[1:]


async def join():
    async with connect(ETCD, timeout=5) as etcd:
        async with register(etcd, "a.b.c", ModelCard(name="m"), url="http://a:1", group=Membership("g", 0, 1)) as me:
            async with join_ranks(me) as ranks:
                await ranks.rendezvous(5)
    return etcd, me, ranks


def read(connecting):
    with connecting as connection, sync.watch(connection) as fleet:
        return connection, fleet


WAYS = (
    lambda: asyncio.run(join()),
    lambda: read(sync.connect(ETCD, timeout=5)),
    lambda: read(sync.connect_relay(RELAY, timeout=5)),
)


def fork(when):
    if (child := os.fork()) == 0:
        signal.alarm(20)
        for way in WAYS:
            try:
                way()
                print(when, "works", flush=True)
            except RollbookError as error:
                print(when, "names the fork" if "forked" in str(error) else error, flush=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


fork("before")
for connecting in (sync.connect(ETCD), sync.connect_relay(RELAY)):
    with connecting as connection, sync.watch(connection):
        fork("while")
closed = [way() for way in WAYS]  # A program's variables outlive their blocks.
fork("after")
