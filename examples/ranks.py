"""A leader feeds tasks to four ranks in lock-step, and they report back what they finish.

    python examples/ranks.py

Each rank is a process here. On a cluster, each node would run `rank_main` with its own rank.
"""

import multiprocessing

from rollbook.discovery import Membership, ModelCard
from rollbook.watchers import sync
from rollbook.watchers.ranks.sync import join_ranks

SIZE, STEPS = 5, 3


def rank_main(rank: int) -> None:
    place = Membership("example", rank, SIZE, headless=rank > 0)
    card, url = (ModelCard(name="big-model"), "http://127.0.0.1:8000") if rank == 0 else (None, "")
    with (
        sync.connect() as etcd,
        sync.register(etcd, "example.big.generate", card, url=url, group=place, state="starting") as me,
        join_ranks(me) as ranks,
    ):
        ranks.rendezvous(timeout=60)
        tasks = ranks.channel("tasks", window=1)
        me.resume()  # The group is routable once every rank has said so.
        for step in range(STEPS):
            if rank == 0:
                tasks.send(f"batch {step}".encode())
                finished = sorted(tasks.receive().sender for _ in range(SIZE - 1))
                print(f"batch {step} was finished by ranks {finished}", flush=True)
            else:
                tasks.send(b"finished " + tasks.receive().payload)
        ranks.barrier()


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(SIZE) as processes:
        processes.map(rank_main, range(SIZE), chunksize=1)
