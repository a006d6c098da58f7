"""The event log and `/metrics`, with 2,000 workers and 115 models"""

import time
from functools import partial

import aiohttp

from rollbook.watchers import connect_relay, watch
from rollbook.watchers.monitoring.event_log import MOST_EVENTS
from rollbook.watchers.monitoring.events import EventQuery
from rollbook.watchers.monitoring.history import History
from rollbook.watchers.monitoring.remote import read_events
from tests.rig import records
from tests.rig.processes import rollbook
from tests.rig.processes import run as run_command
from tests.rig.waiting import until

from .fleets import ENDPOINT, FIRST_ID, fleet, stocked, worker
from .report import at_most, milliseconds, show, within

WORKERS, MODELS = 2000, 115


def of_its_model(number):
    return worker(number, fields={"display_name": f"model-{number % MODELS}"})


def state(number, turn):
    return records.lifecycle(FIRST_ID + number, ENDPOINT, state="ready" if turn % 2 else "paused")


def change_microseconds(size):
    """Of the history alone, for a change of state. All the workers are of one model."""
    offline = records.Offline(fleet(size))
    history, spent = History(offline.view.current), 0
    for turn in range(4000):
        snapshot = offline.write(state(turn // 2 % 100, turn))
        started = time.perf_counter()
        history.advance(snapshot, ())
        spent += time.perf_counter() - started
    return spent / 4000 * 1e6


async def run():
    large, small = change_microseconds(10_000), change_microseconds(100)
    show("Logging a change, among 10,000 workers", large, "µs", within("among 100", 1.5), among_100=small)
    async with stocked(fleet(WORKERS, of_its_model)) as (cluster, etcd), aiohttp.ClientSession() as http:
        with rollbook("serve", "--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0", etcd=cluster.endpoints) as server:
            address, url = (await server.says("gRPC on")).partition(",")[0], await server.says("HTTP on")
            async with connect_relay(address) as relay, watch(relay) as watched:

                async def change(changed):
                    revision = await records.write(etcd, changed)
                    await until(watched, lambda now: now.revision >= revision)

                async def scrape():
                    async with http.get(f"{url}metrics") as response:
                        assert (await response.text()).count("\nrollbook_model_ready{") == MODELS

                async def after_changes():
                    times = []
                    for _ in range(9):
                        await change(records.mark(FIRST_ID, ENDPOINT, taints=[str(time.time())]))
                        times.append(await milliseconds(scrape, 1))
                    return sorted(times)[4]

                async def ask(last=0, **conditions):
                    return sum([len(batch) async for batch in read_events(relay, EventQuery(**conditions), last)])

                show("`/metrics`, after a change", await after_changes(), "ms", at_most(100))
                show("`/metrics`, with no change", await milliseconds(scrape), "ms")
                for turn in range(MOST_EVENTS // WORKERS + 2):
                    await change(fleet(WORKERS, lambda number, turn=turn: state(number, turn)))
                assert await ask() == MOST_EVENTS + 1
                show("`/metrics`, after a change, with a full log", await after_changes(), "ms", at_most(100))
                show("A full log: the newest 100", await milliseconds(lambda: ask(100)), "ms")
                show("One worker's events", await milliseconds(lambda: ask(worker=f"{FIRST_ID:x}")), "ms", at_most(100))
                show("All 20,000", await milliseconds(ask), "ms")

            for flags in "--last 1", "--model model-7", "--json", "--since 1h":
                command = partial(run_command, "events", *flags.split(), "--relay", address)
                show(f"`rollbook events {flags}`, from start to exit", await milliseconds(command, 3), "ms")
