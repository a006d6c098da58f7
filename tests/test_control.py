import json
from functools import partial

import pytest

from rollbook.discovery import InvalidInput, Membership, UnknownWorker
from rollbook.discovery.etcd import ops
from rollbook.discovery.etcd.ops import Span
from rollbook.watchers import Selector, WouldEmpty, clear_marks, cordon, drain, taint, uncordon, watch
from tests.rig.records import card, instance, key, mark, name, registered, stored, worker, workers, write
from tests.rig.waiting import eventually, live_with, until


async def test_an_operators_taints_and_the_workers_own_do_not_overwrite_each_other(etcd):
    async with registered(etcd, taints={"own", "both"}) as me, watch(etcd) as fleet:

        async def card_has(*taints):
            await until(fleet, lambda s: s.workers[me.name].runtime_config.taints == set(taints))

        await taint(etcd, me.id, add={"theirs", "both"})
        await card_has("own", "both", "theirs")
        await me.set_taints({"new", "both"})
        await card_has("new", "both", "theirs")
        await taint(etcd, me.id, set=())
        await card_has("new", "both")


async def test_marks_survive_lease_loss_and_a_restart(cluster, etcd):
    async with watch(etcd) as fleet:
        async with registered(etcd) as me:
            await taint(etcd, me.id, add={"theirs"})
            await cordon(etcd, me.id, reason="fan", force=True)
            cluster.ctl("lease", "revoke", *cluster.leases())
            await eventually(lambda: len(cluster.keys()) == 3)
            await me.resume()
            assert cluster.keys("v1/instances/") == []
        assert (await until(fleet, lambda s: s.excluded[me.name].state == "gone")).excluded[me.name].mark.cordoned
        async with registered(etcd) as me:
            assert me.mark.reason == "fan" and cluster.keys("v1/instances/") == []
            await uncordon(etcd, me.id)
            assert (await live_with(fleet, 1)).workers[me.name].runtime_config.taints == {"theirs"}
        await clear_marks(etcd, me.name)
        assert cluster.keys() == []


async def test_uncordoning_does_not_make_an_unready_worker_routable(cluster, etcd):
    async with registered(etcd) as me:
        await cordon(etcd, me.id, force=True)
        await me.update(state="unhealthy")
        await uncordon(etcd, me.id)
        assert cluster.keys("v1/instances/") == []


async def test_a_dynamo_workers_records_keep_their_lease_and_spelling(cluster, etcd):
    link = await etcd.link()
    lease = (await link.grant(60)).id
    original = worker(1, taints=["both", "own"], later_field={"n": 0.8500000238418579})
    await link.txn(ops.put(each, value, lease) for each, value in original.items())
    await taint(etcd, "1", add={"both", "theirs"})
    await cordon(etcd, "1", force=True)
    now = await stored(etcd)
    assert json.loads(now[key("instances", 1)])["type"] == "Cordoned"
    assert json.loads(now[key("mdc", 1)])["card_json"]["runtime_config"]["taints"] == ["both", "own", "theirs"]
    leases = {kv.key: kv.lease for kv in (await link.range(Span(b"v1/", b"v10"))).kvs}
    assert leases == dict.fromkeys(original, lease) | {key("marks", 1): 0}
    await clear_marks(etcd, "1")
    assert await stored(etcd) == original
    await link.revoke(lease)
    assert cluster.keys() == []


async def test_a_dynamo_worker_that_sets_its_taints_does_not_hide_the_operators(etcd):
    await write(etcd, worker(1))
    await taint(etcd, "1", add={"theirs"})
    await write(etcd, card(1, taints=["own"]))
    async with watch(etcd) as fleet:
        assert fleet.current.workers[name(1)].taints == {"own", "theirs"}
        await taint(etcd, "1", add={"theirs"})
        await until(fleet, lambda s: s.workers[name(1)].runtime_config.taints == {"own", "theirs"})


async def test_selectors_dry_runs_and_emptying(cluster, etcd):
    revision = await write(etcd, workers([1, 2], taints=["blue"]) | worker(3) | worker(4, "test.llama.generate"))
    blue = Selector(taints={"blue"})
    assert [each[:3] for each in await cordon(etcd, where=blue, dry_run=True)] == [
        (name(1), True, ""),
        (name(2), True, ""),
    ]
    with pytest.raises(WouldEmpty, match="'llama' in prod"):
        await cordon(etcd, scope="prod.llama")
    with pytest.raises(UnknownWorker, match="taint=green"):
        await cordon(etcd, where=Selector(taints={"green"}))
    with pytest.raises(InvalidInput, match="name one worker"):
        await cordon(etcd)
    assert cluster.revision() == revision
    await cordon(etcd, where=blue)
    assert [outcome.changed for outcome in await cordon(etcd, where=blue)] == [False, False]
    assert [outcome.changed for outcome in await uncordon(etcd, scope="prod")] == [True, True, False]


async def test_cordoning_one_member_counts_as_losing_its_group(etcd):
    async with registered(etcd, 0, group=Membership("g", 0, 2)) as me, registered(etcd, 1, group=Membership("g", 1, 2)):
        with pytest.raises(WouldEmpty):
            await cordon(etcd, me.name)


async def test_a_mark_that_cannot_be_read_is_not_overwritten(etcd):
    await write(etcd, worker(1) | {key("marks", 1): b'{"format": 2}'})
    with pytest.raises(InvalidInput, match="clear it first"):
        await taint(etcd, "1", add={"a"})
    await clear_marks(etcd, "1")
    assert await stored(etcd) == worker(1)


async def test_an_instance_with_no_card_returns_from_its_cordon(etcd):
    link = await etcd.link()
    lease = (await link.grant(60)).id
    await link.txn(ops.put(each, value, lease) for each, value in instance(1).items())
    await cordon(etcd, "1")
    await uncordon(etcd, "1")
    assert await stored(etcd) == instance(1)


async def test_the_check_for_emptying_sees_the_cordon_just_before(etcd):
    await write(etcd, workers([1, 2]))
    async with watch(etcd, "prod"):
        for _ in range(30):
            await cordon(etcd, name(1))
            with pytest.raises(WouldEmpty):
                await cordon(etcd, name(2))
            await uncordon(etcd, name(1))


BLUE = Selector(taints={"blue"})
MISTAKES = [
    (TypeError, {"worker": "1", "dryrun": True}),
    (TypeError, {"scope": "prod", "selector": BLUE}),
    (TypeError, {"worker": "1", "dry_run": None}),
    (TypeError, {"scope": "prod", "where": None}),
    (TypeError, {"scope": "prod", "where": "taint=blue"}),
    (TypeError, {"scope": "prod", "worker": 0}),
    (TypeError, {"scope": "prod", "worker": []}),
    (TypeError, {"scope": [], "where": BLUE}),
    (InvalidInput, {"scope": "prod", "worker": ""}),
    (InvalidInput, {"scope": "", "where": BLUE}),
    (InvalidInput, {"scope": "prod", "where": Selector(prefer={"blue": 1})}),
]


async def test_a_mistake_that_could_widen_the_target_changes_nothing(cluster, etcd):
    revision = await write(etcd, worker(1, taints=["blue"]) | workers([2, 3]) | mark(3, cordoned=True))
    forced = partial(cordon, force=True), partial(drain, force=True)
    for action in (*forced, partial(taint, add={"a"}), uncordon, clear_marks):
        for error, arguments in MISTAKES:
            with pytest.raises(error):
                await action(etcd, **arguments)
    for arguments in ({"force": "no"}, {"reason": 7}):
        with pytest.raises(TypeError):
            await cordon(etcd, scope="prod", **arguments)
    assert cluster.revision() == revision
