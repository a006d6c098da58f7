"""rollbook on etcd, and Consul, with the same workers. Run it where there is only loopback. It prints JSON."""

import asyncio
import json
import socket
import statistics
import tempfile
import time
from contextlib import asynccontextmanager, contextmanager, suppress
from itertools import count
from pathlib import Path

import aiohttp

from rollbook.watchers import watch
from tests.rig import records
from tests.rig.llama import Llama, write_tiny_model
from tests.rig.ports import free_port
from tests.rig.processes import Process, cpu_seconds, resident_mib, rollbook
from tests.rig.programs import conda
from tests.rig.waiting import eventually, live_with

from ..fleets import FIRST_ID, fleet, stocked, worker
from ..watchers import subject, watcher

SIZES, ROUNDS, UPDATES, IDLE_SECONDS = (100, 2000), 5, 20, 30
# Consul's limits: on the operations in a transaction, and on a value of metadata.
_MOST_OPERATIONS, _LONGEST_VALUE = 64, 512
_newcomers = count(10**6)


@contextmanager
def consul(**config):
    """An agent that joins no other, and so has nobody to gossip with. Gives its process and its URL."""
    ports = {name: free_port() for name in ("http", "serf_lan", "server")} | {"dns": -1, "serf_wan": -1}
    config |= {"bind_addr": "127.0.0.1", "client_addr": "127.0.0.1", "ports": ports, "node_name": "agent"}
    config |= {"disable_update_check": True, "disable_anonymous_signature": True}
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "consul.json").write_text(json.dumps(config | {"data_dir": f"{folder}/data"}))
        with Process(conda("consul"), "agent", "-config-file", path) as process:
            yield process, f"http://127.0.0.1:{ports['http']}"


class OnEtcd:
    def __init__(self, cluster, etcd, size):
        self.pid = cluster.members[0].process.pid
        self._endpoints, self._etcd, self._size = cluster.endpoints, etcd, size

    def watcher(self):
        return watcher("async", self._endpoints, self._size)

    def replacing(self, old, new):
        return records.write(self._etcd, records.gone(worker(old)) | worker(new))


class OnConsul:
    """Each worker is an instance of one service, with its two records as metadata. They share a node."""

    def __init__(self, pid, url, session, size):
        self.pid, self._url, self._session, self._size = pid, url, session, size

    async def stock(self):
        async def has_node():
            with suppress(aiohttp.ClientError):  # Until it has elected itself.
                return await self._put("catalog/register", {"Node": "bench", "Address": "127.0.0.1"})

        await eventually(has_node)
        for start in range(0, self._size, _MOST_OPERATIONS):
            await self._put("txn", [_registering(each) for each in range(self._size)[start:][:_MOST_OPERATIONS]])

    def watcher(self):
        return subject("watch_consul.py", self._url, self._size)

    def replacing(self, old, new):
        return self._put("txn", [_operation("delete", old), _registering(new)])

    async def _put(self, path, document):
        async with self._session.put(f"{self._url}/v1/{path}", json=document, raise_for_status=True) as response:
            return await response.read()


def _operation(verb, number, **fields):
    service = {"ID": f"{FIRST_ID + number:x}", "Service": "generate", **fields}
    return {"Service": {"Verb": verb, "Node": "bench", "Service": service}}


def _registering(number):
    text = b"".join(worker(number).values()).decode()
    meta = {f"part-{start}": text[start : start + _LONGEST_VALUE] for start in range(0, len(text), _LONGEST_VALUE)}
    return _operation("set", number, Address="127.0.0.1", Port=8000, Meta=meta)


@asynccontextmanager
async def both_sides(size):
    async with stocked(fleet(size)) as (cluster, etcd), aiohttp.ClientSession() as session:
        with consul(server=True, bootstrap_expect=1, performance={"raft_multiplier": 1}) as (process, url):
            await (theirs := OnConsul(process.pid, url, session, size)).stock()
            yield OnEtcd(cluster, etcd, size), theirs


async def one_round(side):
    """An update is a transaction in which a new worker replaces another. Each is seen before the next is sent."""
    async with side.watcher() as watching:
        started, synced = await watching.event("started"), await watching.event("synced")
        pids, old, delays = (watching.process.pid, side.pid), 0, []
        before = list(map(cpu_seconds, pids))
        for _ in range(UPDATES):
            new = next(_newcomers)
            update, old = side.replacing(old, new), new
            await watching.tell(f"marker-{FIRST_ID + new:x}")
            await watching.event("armed")
            await asyncio.sleep(0.05)
            sent = time.monotonic()
            await update
            delays.append((await watching.event("seen"))["at"] - sent)
        spent = [(cpu_seconds(pid) - then) / UPDATES * 1e3 for pid, then in zip(pids, before, strict=True)]
    await side.replacing(old, 0)
    return {
        "first_ms": (synced["at"] - started["at"]) * 1e3,
        "visible_ms": statistics.median(delays) * 1e3,
        "watcher_cpu_ms": spent[0],
        "server_cpu_ms": spent[1],
        "watcher_mib": synced["mib"],
        "server_mib": resident_mib(side.pid),
    }


async def watches(size):
    async with both_sides(size) as sides:
        rounds = [[await one_round(side) for side in sides] for _ in range(ROUNDS)]
    return [
        {row: statistics.median(each[row] for each in played) for row in played[0]}
        for played in zip(*rounds, strict=True)
    ]


async def idle(folder):
    """A sidecar and an agent in client mode, which both check one llama-server every 2 s."""
    llama = Llama(write_tiny_model(folder / "tiny.gguf"))
    service = {"name": "generate", "check": {"http": f"{llama.url}/health", "interval": "2s"}}
    async with stocked({}) as (cluster, etcd), watch(etcd) as watched:
        with (
            Process(*llama.command),
            rollbook("register", "--url", llama.url, etcd=cluster.endpoints) as sidecar,
            consul(service=service) as (agent, _),
        ):
            await live_with(watched, 1)
            await agent.says("Consul agent running")
            before = {pid: cpu_seconds(pid) for pid in (sidecar.pid, agent.pid)}
            await asyncio.sleep(IDLE_SECONDS)
            return {
                "idle_cpu": [(cpu_seconds(pid) - then) / IDLE_SECONDS * 100 for pid, then in before.items()],
                "idle_mib": list(map(resident_mib, before)),
            }


async def main():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Consul must run where there is only loopback"
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps({"watches": {size: await watches(size) for size in SIZES}} | await idle(Path(folder))))


asyncio.run(main())
