"""Records written by hand in Dynamo's format, and a join from scratch to compare views with."""

import json
from contextlib import asynccontextmanager, nullcontext

from rollbook.discovery import ModelCard, register
from rollbook.discovery._support.latest import Latest
from rollbook.discovery._support.services import open_services
from rollbook.discovery.etcd import ops
from rollbook.discovery.etcd.ops import Span
from rollbook.discovery.format.keys import Keyspace
from rollbook.watchers.join.join import Join
from rollbook.watchers.sources.narrowed import narrowed
from rollbook.watchers.sources.publisher import Publisher

from .waiting import until

ENDPOINT = "prod.llama.generate"
CARD = ModelCard(name="llama")


def name(number, endpoint=ENDPOINT):
    return f"{endpoint}/{number:x}"


def key(kind, number, endpoint=ENDPOINT):
    return f"v1/{kind}/{'/'.join(endpoint.rsplit('.', 2))}/{number:x}".encode()


def _addressed(kind, number, endpoint, **fields):
    path = dict(zip(("namespace", "component", "endpoint"), endpoint.rsplit(".", 2), strict=True))
    return json.dumps({"type": kind, **path, "instance_id": number, **fields}, separators=(",", ":")).encode()


def instance(number, endpoint=ENDPOINT, transport=None):
    transport = transport or {"tcp": f"127.0.0.1:9/{number:x}/{endpoint.replace('.', '/')}"}
    return {key("instances", number, endpoint): _addressed("Endpoint", number, endpoint, transport=transport)}


def card(number, endpoint=ENDPOINT, model="llama", fields=None, adapter=None, **config):
    body = {
        "display_name": adapter or model,
        "slug": "llama",
        "kv_cache_block_size": 16,
        "migration_limit": 0,
        "model_type": "Chat | Completions",
        "model_input": "Tokens",
        "worker_type": "aggregated",
        "runtime_config": config,
        **({"lora": {"name": adapter}} if adapter else {}),
        **(fields or {}),
    }
    suffix = {"model_suffix": adapter} if adapter else {}
    value = _addressed("Model", number, endpoint, card_json=body, **suffix)
    return {key("mdc", number, endpoint) + (f"/{adapter}".encode() if adapter else b""): value}


def lifecycle(number, endpoint=ENDPOINT, state="ready", **fields):
    return {key("lifecycle", number, endpoint): json.dumps({"format": 1, "state": state, **fields}).encode()}


def mark(number, endpoint=ENDPOINT, **fields):
    return {key("marks", number, endpoint): json.dumps({"format": 1, **fields}).encode()}


def manifest(model="llama", namespace="prod", **fields):
    return {f"v1/manifests/{namespace}/{model}".encode(): json.dumps({"format": 1, **fields}).encode()}


def worker(number, endpoint=ENDPOINT, **card_arguments):
    return instance(number, endpoint) | card(number, endpoint, **card_arguments)


def workers(numbers, endpoint=ENDPOINT, **card_arguments):
    return {key: value for n in numbers for key, value in worker(n, endpoint, **card_arguments).items()}


VARIED = (
    workers([1, 2, 3], fields={"aliases": ["chat"]}, taints=["a"])
    | card(1, adapter="sql")
    | lifecycle(2, labels={"rack": "r7"}, weight=3, group={"name": "g", "rank": 0, "size": 1, "contact": {"a": "b"}})
    | mark(3, cordoned=True)
    | manifest(splits=[{"where": ["taint=a"], "percent": 5}])
    | {b"v1/mdc/prod/bad": b"{"}
)


def gone(records):
    return dict.fromkeys(records)


async def write(etcd, records):
    """Puts, and deletes where the value is None. Up to 128 share a revision, and the last is returned."""
    writes = [ops.delete(Span(key)) if value is None else ops.put(key, value) for key, value in records.items()]
    for batch in ops.batches(writes):
        reply = await etcd.attempt(lambda link, batch=batch: link.txn(batch), timeout=30)
    return reply.header.revision


async def stored(etcd, revision=0):
    reply = await etcd.attempt(lambda link: link.range(Span(b"v1/", b"v10"), revision=revision), timeout=30)
    return {kv.key: kv.value for kv in reply.kvs}


class Offline:
    """A source with no etcd: the join, and its view."""

    confirmed_at = unconfirmed_for = 0

    def __init__(self, records=None):
        self.join, self.view, self.applied_revision = Join(Keyspace()), Publisher(self), 0
        self.lost, self.roll_call = self.join.lost, Latest(0)
        self.write(records or {})

    def write(self, records):
        for each, value in records.items():
            self.join.set(each, value)
        while not self.join.settled:
            self.view.stage(self.join.settle(3))
        self.applied_revision += 1
        self.view.publish(self.applied_revision)
        return self.view.current

    def announcing(self, describe, news):
        return nullcontext()

    def check(self):
        pass

    @asynccontextmanager
    async def open_view(self, scope, where):
        async with open_services() as services, narrowed(services, self.view, scope, where) as view:
            yield view


def joined(records):
    """As a watcher sees them, which reads no frontend's record."""
    return Offline({key: value for key, value in records.items() if not key.startswith(b"v1/frontends/")}).view.current


def contents(snapshot):
    return dict(snapshot.workers), dict(snapshot.excluded), dict(snapshot.groups) | dict(snapshot.manifests)


async def assert_converged(etcd, fleet):
    truth = contents(joined(await stored(etcd)))
    await until(fleet, lambda snapshot: snapshot.status == "live" and contents(snapshot) == truth)


def registered(etcd, number=1, card=CARD, **options):
    return register(etcd, ENDPOINT, card, url=f"http://worker-{number}:8000", **options)


def record(fleet):
    """Every snapshot that is published from now on."""
    seen = []
    fleet._view._listeners[seen.append] = None
    return seen
