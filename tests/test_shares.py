"""Weights and splits: the rule, and each way of picking."""

import heapq
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollbook.discovery import InvalidInput, ModelCard
from rollbook.watchers import Selector, clear_marks, connect_relay, cordon, set_weight, uncordon, watch
from rollbook.watchers.outputs.options import RenderOptions
from rollbook.watchers.outputs.traefik import traefik_config
from rollbook.watchers.routing import prompt_prefix, select, shares
from rollbook.watchers.routing.pool.ring import Ring, _points, probes_of
from rollbook.watchers.testing import MemoryFleet
from tests.rig.pools import all_made, pooled
from tests.rig.processes import run
from tests.rig.records import registered, worker, write
from tests.rig.serving import served
from tests.rig.waiting import until

CANARY, V2 = "label=version=v2", {"version": "v2"}


def test_a_split_gets_its_percentage_however_many_workers_it_has():
    fleet = MemoryFleet()
    fleet.declare("llama", splits={CANARY: 5, "taint=absent": 20})
    light, heavy = fleet.add("llama"), fleet.add("llama", weight=3)
    assert shares(fleet.current) == pytest.approx({light: 0.25, heavy: 0.75})
    canaries = [fleet.add("llama", labels=V2) for _ in range(5)]
    assert shares(fleet.current) == pytest.approx({light: 0.2375, heavy: 0.7125} | dict.fromkeys(canaries, 0.01))
    only_canaries = pytest.approx(dict.fromkeys(canaries, 0.2))
    assert shares(fleet.current, select(fleet.current, Selector(labels=V2))) == only_canaries
    fleet.cordon(light)
    fleet.remove(heavy)
    assert shares(fleet.current) == only_canaries


def test_a_declared_alias_splits_its_requests_between_two_models():
    fleet = MemoryFleet()
    fleet.declare("chat", splits={"model=new": 10})
    old, new = (fleet.add(ModelCard(name=name, aliases=["chat"])) for name in ("old", "new"))
    assert shares(fleet.current, model="chat") == pytest.approx({old: 0.9, new: 0.1})
    assert shares(fleet.current) == pytest.approx({old: 0.5, new: 0.5})


def test_a_split_of_nothing_serves_only_when_nobody_else_can():
    fleet = MemoryFleet()
    fleet.declare("llama", splits={CANARY: 0})
    stable, dark = fleet.add("llama"), fleet.add("llama", labels=V2)
    assert shares(fleet.current) == {stable: 1, dark: 0}
    fleet.remove(stable)
    assert shares(fleet.current) == {dark: 1}


@given(
    st.lists(st.tuples(st.sampled_from("mn"), st.sampled_from("abc"), st.floats(0.001, 1000)), min_size=1, max_size=5),
    st.tuples(st.floats(0, 50), st.floats(0, 50)),
)
def test_shares_add_up_and_a_split_never_moves_traffic_between_models(workers, percents):
    fleet = MemoryFleet()
    fleet.declare("m", splits=dict(zip(("taint=a", "taint=b"), percents, strict=True)))
    names = [fleet.add(model, taints=[taint], weight=weight) for model, taint, weight in workers]
    due = shares(fleet.current)
    assert sum(due.values()) == pytest.approx(1) and min(due.values()) >= 0
    for name, (model, _, weight) in zip(names, workers, strict=True):
        assert model == "m" or due[name] == pytest.approx(weight / sum(each[2] for each in workers))


@pytest.mark.parametrize("weight", [0, -1, 1001, float("nan"), "2", True])
def test_a_bad_weight_is_refused(weight):
    with pytest.raises(InvalidInput, match=r"from 0\.001 to 1,000"):
        MemoryFleet().add("llama", weight=weight)


async def test_an_operators_weight_overrides_a_workers_own_until_it_is_reset(cluster, etcd):
    async def weights_are(*expected):
        await until(fleet, lambda s: sorted(each.weight for each in s.workers.values()) == sorted(expected))

    await write(etcd, worker(1, "dynamo.llama.generate"))  # As Dynamo writes it, with no lifecycle.
    async with served(cluster.endpoints) as serving, connect_relay(serving.grpc) as relay, watch(relay) as fleet:
        async with registered(etcd, 2, weight=3) as me:
            await weights_are(1, 3)
            await run("weight", "--where", "model=llama", "0.5", etcd=cluster.endpoints)
            await me.update(weight=4)
            await cordon(etcd, me.name, force=True)
            await uncordon(etcd, me.name)
            await weights_are(0.5, 0.5)
            await set_weight(etcd, me.name, weight=None)
            await weights_are(0.5, 4)
            await clear_marks(etcd, "1")
            await weights_are(1, 4)
            assert cluster.keys("v1/marks/") == []


async def traffic(workers, busy, count=2000, slowness=None, way="least_in_flight"):
    """The fraction that each worker gets, with `busy` requests in flight that take random times."""
    chance, running, counts, now = random.Random(1), [], Counter(), 0
    for number in range(count):
        ticket = await workers.checkout(**{way: str(number)} if way in ("key", "affinity") else {"strategy": way})
        counts[name := ticket.worker.name] += 1
        heapq.heappush(running, (now + chance.expovariate(1) * (slowness or {}).get(name, 1), number, ticket))
        if len(running) > busy:
            now, _, ended = heapq.heappop(running)
            ended.release()
    for *_, ticket in running:
        ticket.release()
    return {name: each / count for name, each in counts.items()}


@pytest.mark.parametrize(
    ("way", "busy"),
    [
        *(("least_in_flight", busy) for busy in (0, 1, 3, 12, 100)),
        *((way, 12) for way in ("round_robin", "random", "key", "affinity")),
    ],
)
@pytest.mark.parametrize("percent", [0, 5])
async def test_every_way_of_picking_meets_splits_and_weights_within_two_points(way, busy, percent):
    random.seed(1)
    fleet = MemoryFleet()
    fleet.add("llama")
    fleet.add("llama", weight=3)
    async with pooled(fleet) as workers:
        fleet.add("llama", labels=V2)
        workers.pick()
        fleet.declare("llama", splits={CANARY: percent})
        await all_made(fleet, workers)
        due = {name: share for name, share in shares(fleet.current).items() if share}
        count = 2000 if way in ("least_in_flight", "round_robin") else 5000
        assert await traffic(workers, busy, count, way=way) == pytest.approx(due, abs=0.02)


async def test_a_canary_that_fails_fast_attracts_no_more_and_a_slow_worker_sheds_load():
    fleet = MemoryFleet()
    fleet.declare("llama", splits={CANARY: 5})
    canary, _, slow = fleet.add("llama", labels=V2), fleet.add("llama"), fleet.add("llama", weight=2)
    async with pooled(fleet) as workers:
        got = await traffic(workers, 30, slowness={canary: 0.001, slow: 20})
        assert got[canary] == pytest.approx(0.05, abs=0.005) and got[slow] < 0.4


async def test_a_changed_weight_applies_to_the_next_pick_and_a_growing_split_keeps_its_keys():
    fleet = MemoryFleet()
    stable, canary = fleet.add("llama"), fleet.add("llama", labels=V2)
    async with pooled(fleet) as workers:
        workers.pick()
        fleet.update(stable, weight=9)
        assert await traffic(workers, 0, 200) == pytest.approx({stable: 0.9, canary: 0.1}, abs=0.02)
        kept = []
        for percent in (5, 20):
            fleet.declare("llama", splits={CANARY: percent})
            kept.append({key for key in range(500) if workers.pick(key=str(key)).name == canary})
        assert set() < kept[0] < kept[1]


@pytest.mark.parametrize("size", [2, 40])
async def test_affinity_holds_until_a_worker_is_crowded_and_then_spills_in_one_order(size):
    fleet = MemoryFleet()
    for _ in range(size):
        fleet.add("llama")
    orders = []
    for _ in range(2):
        async with pooled(fleet) as workers:
            home = workers.pick(key="hot").name
            assert {workers.pick(affinity="hot").name for _ in range(10)} == {home}
            tickets = [await workers.checkout(affinity="hot") for _ in range(10 * size)]
            orders.append([ticket.worker.name for ticket in tickets[:8]])
            assert orders[-1][:3] == [home] * 3 and max(workers.in_flight.values()) <= 1.25 * 10 + 3
            assert workers.pick(key="hot").name == home
            for ticket in tickets:
                ticket.release()
    assert orders[0] == orders[1] and len(set(orders[0])) > 1


@pytest.mark.parametrize("first_size", [1, 2, 9])
def test_the_ring_agrees_with_a_search_of_all_points_as_names_come_and_go(first_size):
    chance, names = random.Random(first_size), {f"w{number}" for number in range(first_size)}
    ring = Ring({name: name for name in names})
    for _ in range(60):
        points = [(point, name) for name in names for point in _points(name)]
        edges = [(-(2**63),), (2**63 - 1,), (0,), (chance.choice(points)[0],)]
        for probes in [*edges, *(probes_of(chance.randbytes(8)) for _ in range(5))]:
            _, nearest = min(((probe - point - 1) % 2**64, name) for probe in probes for point, name in points)
            assert ring.owner(probes) == nearest
        if (name := f"w{chance.randrange(14)}") not in names:
            names.add(name)
            ring.add(name, name)
        elif len(names) > 1:
            names.remove(name)
            ring.remove(name)


def test_a_prefix_is_the_same_for_later_turns_and_for_prompts_that_start_alike():
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    later = [*chat, {"role": "assistant", "content": "Hello"}, {"role": "user", "content": "More"}]
    other = [chat[0], {"role": "user", "content": "Bye"}]
    assert prompt_prefix({"messages": chat}) == prompt_prefix({"messages": later}) != prompt_prefix({"messages": other})
    assert prompt_prefix({"prompt": "a" * 256 + "b"}) == prompt_prefix({"prompt": ["a" * 300]}) == b"a" * 256
    assert prompt_prefix({"prompt": [1, 23]}) != prompt_prefix({"prompt": [12, 3]})
    assert prompt_prefix({}) is prompt_prefix({"prompt": "\ud800"}) is None


def test_the_traefik_feed_carries_the_shares():
    def weights(fleet):
        services = traefik_config(fleet.current, RenderOptions())["http"]["services"].values()
        return sorted(one.get("weight") for each in services for one in each.get("loadBalancer", {}).get("servers", ()))

    fleet = MemoryFleet()
    fleet.add("llama")
    assert weights(fleet) == [None]
    fleet.add("llama", weight=4)
    assert weights(fleet) == [250_000, 1_000_000]
