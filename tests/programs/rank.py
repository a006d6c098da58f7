"""One rank, which does what each line of its input says."""

import ctypes
import os
import sys
import time

from rollbook.discovery import Membership, ModelCard
from rollbook.discovery._support.timing import Timing
from rollbook.watchers import sync
from rollbook.watchers.ranks import RankLost
from rollbook.watchers.ranks.sync import join_ranks

endpoints, rank, size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
place, url = Membership("g", rank, size), f"http://node-{rank}:8000"
timing = Timing(rank_silence=float(os.environ.get("SILENCE", Timing.rank_silence)))
with (
    sync.connect(endpoints, timing=timing) as etcd,
    sync.register(etcd, "a.b.c", ModelCard(name="m"), url=url, group=place) as me,
):
    try:
        with join_ranks(me) as ranks:
            ranks.rendezvous(60)
            channel = ranks.channel("tasks", window=2)
            print("assembled", flush=True)
            for line in sys.stdin:
                print("entering", line, end="", flush=True)
                if line == "barrier\n":
                    ranks.barrier()
                    print("passed", flush=True)
                if line == "hold the GIL\n":
                    ctypes.PyDLL(None).sleep(int(2 * timing.rank_silence))
                if line == "fork\n" and not os.fork():
                    print("forked as", os.getpid(), flush=True)
                    time.sleep(60)
                    os._exit(0)
                for count in range(10**9 if line == "stream\n" else 0):
                    channel.send(bytes(8 << 20)) if rank == 0 else channel.receive()
                    if count == 2:
                        print("flowing", flush=True)
    except RankLost as error:
        print("lost", error.rank, error, flush=True)
