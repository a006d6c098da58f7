"""Operators' commands"""

import hashlib
import secrets
import statistics
import tempfile
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import grpc
import yaml

from rollbook import watchers
from rollbook.watchers.control.manifests import apply, read_manifest_file
from rollbook.watchers.wire import SERVICE
from rollbook.watchers.wire import discovery_pb2 as pb
from tests.rig import records
from tests.rig.processes import rollbook

from .fleets import FIRST_ID, stocked, worker
from .interfaces import command
from .report import milliseconds, show, within
from .watchers import subject

SMALL, LARGE, MODELS, RACK, MANIFESTS, POOLS = 100, 20_000, 10, 500, 1000, 10
LIVE = "bench.live.generate"
TOKEN = secrets.token_hex(16)


def id_of(number):
    return int.from_bytes(hashlib.sha256(b"%d" % number).digest()[:8]) >> 1


def endpoint_of(number):
    return f"bench.pool-{number % 2}.generate"


def url_of(number):
    return f"http://node-{number}:8000"


def stock(size):
    """As rollbook registers them. The models share two endpoints, and each must keep five workers."""
    stored = {}
    for number in range(size):
        endpoint, url, model = endpoint_of(number), url_of(number), f"model-{number % MODELS}"
        stored |= worker(id_of(number) - FIRST_ID, endpoint, {"http": url}, fields={"display_name": model})
        stored |= records.lifecycle(id_of(number), endpoint, url=url, incarnation="a", labels={"rack": "r1"})
        stored |= records.manifest(model, "bench", min_ready=5)
    return stored


class Operator:
    """The three ways to give a command."""

    def __init__(self, cluster, etcd, channel):
        self.endpoints, self.etcd, self._channel = cluster.endpoints, etcd, channel

    def library(self, action, *arguments, **options):
        return partial(action, self.etcd, *arguments, **options)

    def command(self, *words):
        return command(*words, "--etcd", self.endpoints)

    def grpc(self, method, request):
        async def call():
            start = self._channel.unary_stream(f"/{SERVICE}/{method}", type(request).SerializeToString)
            assert [each async for each in start(request, metadata=[("authorization", f"Bearer {TOKEN}")])]

        return call


@asynccontextmanager
async def operating(cluster, etcd):
    with rollbook(
        "serve", "--grpc", "127.0.0.1:0", etcd=cluster.endpoints, env={"ROLLBOOK_CONTROL_TOKEN": TOKEN}
    ) as it:
        address = await it.says("gRPC on")
        await command("wait", "--relay", address)()
        async with grpc.aio.insecure_channel(address) as channel:
            yield Operator(cluster, etcd, channel)


async def timed(way, reset=None, repeats=3):
    """`reset` comes before each call, so that each has something to change."""
    times = []
    for _ in range(repeats):
        if reset:
            await reset()
        times.append(await milliseconds(way, 1))
    return statistics.median(times)


async def run():
    on_few = {}
    for size in SMALL, LARGE:
        async with stocked(stock(size)) as (cluster, etcd), operating(cluster, etcd) as operator:
            await one_worker(operator, size, on_few)
            for words in ["explain", url_of(7)], ["models"], ["frontends"], ["manifests"], ["marks", "ls"]:
                show(f"`rollbook {words[0]}`, {size:,} workers", await timed(operator.command(*words)), "ms")
            await live_workers(operator, size)
    await manifests()


async def one_worker(operator, size, on_few):
    name, library = records.name(id_of(7), endpoint_of(7)), operator.library
    clear, hold = library(watchers.clear_marks, name), library(watchers.cordon, name)
    for how, text in ("name", name), ("id", f"{id_of(7):x}"), ("URL", url_of(7)):
        target = pb.Target(worker=text)
        ways = {"cordon": (clear, library(watchers.cordon, text), "Cordon", pb.CordonRequest(target=target), [text])}
        if how == "name":
            taint = pb.TaintRequest(target=target, edit=pb.TaintRequest.ADD, taints=["a"])
            weight = pb.WeightRequest(target=target, weight=2)
            ways |= {
                "uncordon": (hold, library(watchers.uncordon, text), "Uncordon", target, [text]),
                "taint": (clear, library(watchers.taint, text, add={"a"}), "Taint", taint, ["add", text, "a"]),
                "weight": (clear, library(watchers.set_weight, text, weight=2), "SetWeight", weight, [text, "2"]),
            }
        for verb, (reset, call, method, request, words) in ways.items():
            taken = await timed(call, reset, 5)
            beside = {"gRPC": await timed(operator.grpc(method, request), reset, 5)}
            beside["command"] = await timed(operator.command(verb, *words), reset, 1)
            if size == SMALL:
                on_few[verb, how] = taken
            else:
                beside["among 100"] = on_few[verb, how]
            goals = [within("among 100", 3)] if size == LARGE and how == "name" else []
            show(f"`{verb}` by {how}, {size:,} workers", taken, "ms", *goals, **beside)
    await clear()


async def live_workers(operator, size):
    """A rack of workers that answer drains, all in one process, and a few pools in another."""
    etcd, endpoints, name = operator.etcd, operator.endpoints, records.name(1, LIVE)
    spare = records.name(0, LIVE)
    rack = {"where": watchers.Selector(labels={"rack": "r7"}), "scope": "bench"}
    everyone = pb.Target(scope="bench", selector=pb.Selector(labels={"rack": "r7"}))

    async def drain(*arguments, **target):
        assert {each.phase for each in await watchers.drain(etcd, *arguments, **target)} == {"idle"}

    async def back_in_service():
        await watchers.uncordon(etcd, scope=LIVE)
        await watchers.uncordon(etcd, name)
        await workers.tell("")
        await workers.event("serving")
        await drain(spare)  # It ends once the pools have caught up.
        await watchers.uncordon(etcd, spare)

    async with subject("rack.py", RACK, LIVE, endpoints) as workers:
        await workers.event("registered")
        async with subject("frontends.py", POOLS, "etcd", endpoints, LIVE) as pools:
            await pools.tell("")
            await pools.event("routing")
            for what, call, target, words in (
                ("one worker", partial(drain, name), pb.Target(worker=name), [name]),
                (f"a rack of {RACK}", partial(drain, **rack), everyone, ["--scope=bench", "-w", "label=rack=r7"]),
            ):
                repeats = 3 if target.worker else 1
                ways = call, operator.grpc("Drain", pb.CordonRequest(target=target)), operator.command("drain", *words)
                taken, by_grpc, by_command = [await timed(way, back_in_service, repeats) for way in ways]
                show(f"A drain of {what}, beside {size:,} workers", taken, "ms", gRPC=by_grpc, command=by_command)
            lifting = await milliseconds(operator.library(watchers.uncordon, **rack), 1)
            show(f"`uncordon` of that rack, beside {size:,} workers", lifting, "ms")
            await back_in_service()
            restart = operator.library(watchers.restart, name, command="true", restarts=False)
            by_command = await timed(operator.command("restart", name, "--exec=true", "--no-restart"), repeats=1)
            show(f"`restart` of one worker, beside {size:,} workers", await timed(restart), "ms", command=by_command)


async def manifests():
    def model(number, least):
        splits = [{"where": [f"label=version=v{number}"], "percent": 5}, {"where": ["taint=canary"], "percent": 1}]
        return {"name": f"model-{number}", "min_ready": least, "splits": splits}

    with tempfile.TemporaryDirectory() as folder:
        async with stocked({}) as (cluster, etcd):
            operator, file, minimums = Operator(cluster, etcd, None), Path(folder) / "models.yaml", iter(range(99))

            async def change_all():
                least = next(minimums)
                models = [model(number, least) for number in range(MANIFESTS)]
                file.write_text(yaml.safe_dump({"namespace": "bench", "models": models}))

            taken = await timed(lambda: apply(etcd, read_manifest_file(file)), change_all)
            by_command = await timed(operator.command("apply", file), change_all)
            show(f"`apply` of {MANIFESTS:,} changed manifests in YAML", taken, "ms", command=by_command)
            show(f"`rollbook manifests`, {MANIFESTS:,} of them", await timed(operator.command("manifests")), "ms")
