"""Commands read only part of the fleet, and must decide as they would on all of it."""

import json
import random
from functools import partial

import pytest

from rollbook.discovery import RollbookError
from rollbook.discovery.etcd import Link
from rollbook.discovery.format.placeholder import placeholder_for
from rollbook.discovery.format.validation import worker_id
from rollbook.watchers import cordon, drain, taint, uncordon
from rollbook.watchers.control import excerpt
from rollbook.watchers.control.budgets import Budgets
from rollbook.watchers.control.excerpt import Excerpt, read_excerpt
from rollbook.watchers.fleet.lookup import find_all
from rollbook.watchers.join.join import Join
from tests.rig.records import (
    ENDPOINT,
    card,
    instance,
    joined,
    key,
    lifecycle,
    manifest,
    mark,
    name,
    stored,
    worker,
    workers,
    write,
)

OTHER = "prod.other.generate"
LONG = 0x6BAA0000000001


def at(number, url, endpoint=ENDPOINT):
    return instance(number, endpoint, {"http": url}) | card(number, endpoint)


def escaped(records):
    return {each: value.replace(b"gpu", b"g\\u0070u") for each, value in records.items()}


NAMED = (
    at(1, "http://gpu-7:8000")
    | at(2, "http://GPU-7.:8000/v1")
    | at(3, "http://gpu-70:8000")
    | at(4, "http://beef")
    | at(5, "http://127.0.0.1:81")
    | at(6, "https://[fd00::7]")
    | at(7, "http://gpü:1")
    | escaped(at(8, "http://gpu-8:8000"))
    | {each: placeholder_for(value) for each, value in instance(9, transport={"http": "http://parked:1"}).items()}
    | worker(0xBEEF)
    | card(1, OTHER)
    | card(0xA, adapter="sql")
    | instance(0xB, transport={"nats_tcp": "a.subject"})
    | workers([LONG, LONG + 1, 0x6BAB0000000001])
    | lifecycle(0xC, state="starting", url="http://loading:1")
    | lifecycle(0xD, state="gone", last_words={"url": "http://crashed:1"})
    | mark(int(worker_id(None, ENDPOINT, "http://away:1"), 16), cordoned=True)
    | worker(0x21, "prod.a+b.generate")
    | worker(0x22, " prod.llama.generate")
    | worker(0x22)
    | {b"v1/mdc/prod/bad": b"{", key("marks", 3): b"{"}
)
TEXTS = f"""
    1 2 A b e beef 6baa 6bab 6ba {LONG:x} {name(3)} {name(0xE)} v1/mdc/prod/bad gpu-7:8000 HTTP://gpu-7:8000/ gpu-7
    https://gpu-7:8000 gpu-70:8000 localhost:81 0.0.0.0:81 [fd00::7] https://[FD00::7]:443 gpü:1 gpu-8:8000 parked:1
    nats://a.subject a.subject loading:1 crashed:1 away:1 nobody:1 http://[ tcp://127.0.0.1:9/beef/prod/llama/generate
"""


async def outcome(action):
    try:
        return await action
    except RollbookError as error:
        return type(error), str(error)


async def test_a_text_names_the_same_workers_as_in_a_whole_list(etcd):
    async def found_in(snapshot, text):
        return find_all(snapshot, text)

    await write(etcd, NAMED)
    whole, seen = joined(NAMED), []
    for text in [*TEXTS.split(), f" {name(1)} ", "prod.a+b.generate/21", f" {name(0x22)}"]:
        part = await read_excerpt(etcd, "", partial(Excerpt.add_named, text=text))
        seen.append(await outcome(found_in(part, text)))
        assert seen[-1] == await outcome(found_in(whole, text)), text
    assert str(seen).count("is ambiguous") == 3 and str(seen).count("no worker has") == 7


def random_fleet(dice):
    records = {}
    for number in range(1, 25):
        endpoint, model = dice.choice([ENDPOINT, ENDPOINT, OTHER]), dice.choice("ab")
        fields = {"worker_type": dice.choice(["prefill", "decode"]), "aliases": dice.choice([[], ["chat"]])}
        records |= worker(number, endpoint, model=model, fields=fields)
        if dice.random() < 0.5:
            place = {"name": dice.choice("gh"), "rank": dice.randrange(2), "size": 2, "launch": dice.randrange(9) // 8}
            records |= lifecycle(number, endpoint, group=place)
        if dice.random() < 0.2:
            records |= mark(number, endpoint, cordoned=True)
    for model in "a", "b", "chat":
        records |= manifest(model, min_ready=dice.randrange(1, 5))
    return records


async def test_a_budget_allows_and_refuses_as_on_a_whole_list(etcd, monkeypatch):
    async def by_whole_list():
        Budgets(everything).check([each])

    async def by_cordon():
        await cordon(etcd, each, dry_run=True)

    monkeypatch.setattr(excerpt, "_NEIGHBOURS", (2, 6))
    await write(etcd, records := random_fleet(random.Random(0)))
    everything, refused = joined(records), set()
    for each in everything.workers:
        refusal = await outcome(by_cordon())
        assert refusal == await outcome(by_whole_list()), each
        refused.add(bool(refusal))
    assert refused == {True, False}


async def test_a_group_is_judged_by_all_its_members(etcd, monkeypatch):
    """The first two look like a ready group, but a later launch has replaced them."""
    monkeypatch.setattr(excerpt, "_NEIGHBOURS", (3,))
    await write(etcd, workers([1, 2, 3, 9]))
    for number, rank, launch in (2, 0, 0), (3, 1, 0), (9, 0, 1):
        await write(etcd, lifecycle(number, group={"name": "g", "rank": rank, "size": 2, "launch": launch}))
    with pytest.raises(RollbookError, match="leaves no worker"):
        await cordon(etcd, name(1))


async def test_a_command_for_one_worker_parses_little_of_the_fleet(etcd, monkeypatch):
    parsed, parse = set(), Join.set
    await write(etcd, {each: value for n in range(100) for each, value in at(n, f"http://gpu-{n}:1").items()})
    monkeypatch.setattr(Join, "set", lambda join, key, value: parsed.add(key) or parse(join, key, value))
    await taint(etcd, "7", add={"a"})
    await drain(etcd, "gpu-7:1", force=True)
    await uncordon(etcd, name(7))
    assert parsed == {key(kind, 7) for kind in ("instances", "marks", "mdc")}
    await cordon(etcd, name(7))
    assert len(parsed) < 80


async def test_workers_share_transactions_and_one_bad_mark_spoils_no_other(etcd, monkeypatch):
    writes, send = [], Link.txn
    await write(etcd, workers(range(64)) | {key("marks", 5): b"{"})
    monkeypatch.setattr(Link, "txn", lambda *arguments: writes.append(arguments) or send(*arguments))
    results = await taint(etcd, scope="prod", add={"a"})
    assert [each.worker for each in results if not each.changed or each.error] == [name(5)] and len(writes) < 10
    marks = [value for each, value in (await stored(etcd)).items() if b"/marks/" in each and value != b"{"]
    assert [json.loads(each)["taints"] for each in marks] == [["a"]] * 63
