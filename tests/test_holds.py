"""Budgets, named holds, and marks that outlast etcd's data."""

import json
from contextlib import AsyncExitStack, suppress
from functools import partial

import pytest

from rollbook.discovery import InvalidInput, Membership, ModelCard, Unreachable, connect, register
from rollbook.discovery._support.tasks import gather
from rollbook.discovery.etcd import Link, ops
from rollbook.discovery.format.holds import UNMARKED, holds_of, with_hold
from rollbook.discovery.format.records import Hold
from rollbook.watchers import Selector, WouldEmpty, cordon, prune_marks, taint, uncordon, watch
from rollbook.watchers.control import holding
from rollbook.watchers.control.frontends import someone_keeps_marks
from rollbook.watchers.control.manifests import DeclaredModel, ManifestFile, apply
from rollbook.watchers.routing import broadcast, models
from tests.rig.processes import run
from tests.rig.records import (
    ENDPOINT,
    card,
    gone,
    instance,
    joined,
    key,
    lifecycle,
    manifest,
    mark,
    name,
    record,
    registered,
    stored,
    worker,
    workers,
    write,
)
from tests.rig.serving import served
from tests.rig.timing import QUICK
from tests.rig.waiting import eventually, live_with, until
from tests.rig.wire import Wire
from tests.test_groups import WHOLE


async def truth(etcd):
    return joined(await stored(etcd))


async def holds(etcd, number):
    return holds_of((await truth(etcd)).get(name(number)).mark)


@pytest.mark.parametrize("declared, left", [({}, 1), (manifest(min_ready=3), 3), (manifest(min_ready=0), 0)])
async def test_cordons_at_once_stop_at_the_minimum(etcd, declared, left):
    async def attempt(number):
        with suppress(WouldEmpty):
            await cordon(etcd, name(number))

    await write(etcd, workers(range(6)) | declared)
    for _ in range(3):
        await gather(partial(attempt, number) for number in range(6))
        assert len((await truth(etcd)).workers) == left
        for number in range(6):
            await uncordon(etcd, name(number))


async def test_a_declared_alias_or_adapter_has_its_workers_and_a_budget(etcd):
    async with (
        registered(etcd, 1, id=1, adapters={"sql"}),
        register(etcd, ENDPOINT, ModelCard(name="llama", aliases=["chat"]), url="http://b:1", id=2),
        register(etcd, ENDPOINT, ModelCard(name="other", aliases=["chat"]), url="http://c:1", id=3),
    ):
        await write(etcd, manifest("sql") | manifest("chat", min_ready=2))
        listed = {each.name: (each.ready, each.below_minimum) for each in models(await truth(etcd))}
        assert listed == dict.fromkeys(["chat", "llama", "other", "sql"], (True, ()))
        for number, declared in (1, "sql"), (2, "chat"):
            with pytest.raises(WouldEmpty, match=f"for '{declared}'"):
                await cordon(etcd, name(number))


def before_the_next_write(monkeypatch, act):
    """`act` is given the transaction, and may send it or not."""
    send = Link.txn

    async def intercept(link, steps, guards=()):
        if not guards:
            return await send(link, steps)
        monkeypatch.setattr(Link, "txn", send)
        return await act(partial(send, link, steps, guards))

    monkeypatch.setattr(Link, "txn", intercept)


async def test_a_cordon_that_reaches_etcd_late_does_not_bring_its_hold_back(etcd, monkeypatch):
    async def delay(send):
        delayed.append(send)
        raise Unreachable("no answer")

    delayed = []
    await write(etcd, workers([1, 2]))
    before_the_next_write(monkeypatch, delay)
    await cordon(etcd, name(1))
    await uncordon(etcd, name(1))
    assert not (await delayed[0]()).succeeded and not await holds(etcd, 1)


async def test_an_uncordon_that_loses_its_reply_does_not_lift_a_later_hold(etcd, monkeypatch):
    async def lose_the_reply(send):
        await send()
        await cordon(etcd, name(1), reason="ECC errors")
        raise Unreachable("no answer")

    await write(etcd, workers([1, 2]))
    await cordon(etcd, name(1))
    before_the_next_write(monkeypatch, lose_the_reply)
    assert "ECC errors" in (await uncordon(etcd, name(1)))[0].note and await holds(etcd, 1)


async def test_a_cordon_lists_again_only_if_what_others_wrote_may_matter(etcd, monkeypatch):
    async def overtake(number, send):
        await write(etcd, instance(1) | mark(number, cordoned=True))
        return await send()

    async def count(*arguments):
        lists.append(arguments)
        return await prepare(*arguments)

    lists, prepare = [], holding._MarkWriter._prepare
    monkeypatch.setattr(holding._MarkWriter, "_prepare", count)
    await write(etcd, card(1) | worker(2))
    before_the_next_write(monkeypatch, partial(overtake, 2))
    with pytest.raises(WouldEmpty):  # It cost nothing when it was listed.
        await cordon(etcd, name(1))
    await write(etcd, workers([3, 4]))
    before_the_next_write(monkeypatch, partial(overtake, 3))
    assert (await cordon(etcd, name(1)))[0].changed and len(lists) == 3


async def test_an_apply_that_a_prune_overtakes_stores_its_whole_file(etcd, monkeypatch):
    def file(*models):
        return ManifestFile("prod", tuple(map(DeclaredModel, models)))

    async def overtake(send):
        await apply(etcd, file("a"), prune=True)
        return await send()

    await apply(etcd, file("a", "b"))
    before_the_next_write(monkeypatch, overtake)
    await apply(etcd, file("b", "c"))
    assert sorted(each.model for each in (await truth(etcd)).manifests.values()) == ["a", "b", "c"]


async def test_a_refusal_says_what_is_left_and_who_holds_the_others(etcd):
    await write(etcd, WHOLE | workers([7, 8]) | manifest(min_ready=2))
    await cordon(etcd, name(7), reason="ECC errors", by="night shift")
    with pytest.raises(WouldEmpty) as refusal:
        await cordon(etcd, name(1))
    assert str(refusal.value) == (
        f"this leaves only {name(8)} for 'llama' in prod (aggregated), which must keep 2;"
        f" {name(7)} is held by night shift (hold worker: ECC errors)"
    )
    assert (await cordon(etcd, name(7), hold="more"))[0].changed  # It is out already, and costs nothing.


async def test_a_cordon_by_scope_and_one_by_name_are_lifted_apart(etcd):
    await write(etcd, workers([1, 2]) | mark(2, cordoned=True, reason="from 0.1.0"))
    await cordon(etcd, name(1), reason="ECC errors", force=True)
    await cordon(etcd, scope="prod", reason="upgrade", force=True)
    await cordon(etcd, scope="prod", hold="script")
    assert (await truth(etcd)).excluded[name(1)].reason == "ECC errors; upgrade"
    assert "hold script" in (await uncordon(etcd, scope="prod"))[0].note
    await uncordon(etcd, scope="prod", hold="script")
    assert [each.reason for _, each in sorted((await truth(etcd)).excluded.items())] == ["ECC errors", "from 0.1.0"]
    await cordon(etcd, name(1), hold="script")
    await uncordon(etcd, name(1))
    assert list((await truth(etcd)).workers) == [name(1)]


async def test_placing_a_hold_again_neither_shortens_it_nor_drops_its_reason(etcd):
    await write(etcd, workers([1, 2]))
    await cordon(etcd, name(1), reason="ECC errors")
    await cordon(etcd, name(1), reason="reboot", duration=1)
    (hold,) = (await holds(etcd, 1)).values()
    assert (hold.reason, hold.until) == ("ECC errors; reboot", 0) and "@" in hold.by


def test_a_script_that_places_its_hold_again_and_again_does_not_fill_the_mark():
    marked = UNMARKED
    for number in range(500):
        marked = with_hold(marked, "cron", Hold(reason=f"check {number} failed"))
    assert marked.reason.startswith("check 0 ") and marked.reason.endswith("…; check 499 failed")
    assert len(marked.reason) < 1100


async def test_a_cordon_is_refused_where_the_minimum_is_unknown_or_the_reason_is_not_text(etcd):
    await write(etcd, workers([1, 2]) | manifest(min_ready="two"))
    with pytest.raises(WouldEmpty, match="unknown, since the manifest is invalid"):
        await cordon(etcd, name(1))
    with pytest.raises(InvalidInput, match="UTF-8"):
        await cordon(etcd, name(1), reason="caf\udce9", force=True)


async def test_a_hold_expires_by_its_worker_or_else_by_serve(cluster, etcd):
    async with registered(etcd, id=1), watch(etcd) as fleet:
        await write(etcd, worker(2))
        await cordon(etcd, scope="prod", duration=0.3, force=True)
        await until(
            fleet, lambda s: list(s.workers) == [name(1)] and name(2) in s.excluded and not s.workers[name(1)].mark
        )
        async with served(cluster.endpoints):
            await live_with(fleet, 2)
        assert cluster.keys("v1/marks/") == []


async def test_a_selector_reaches_a_worker_that_is_loading_and_lifts_its_hold_while_it_is_away(cluster, etcd):
    rack = Selector(labels={"rack": "r7"})
    await write(
        etcd,
        card(2) | instance(2, transport={"http": "http://b:1"}) | lifecycle(3, state="starting", labels={"rack": "r8"}),
    )
    async with register(etcd, ENDPOINT, None, url="http://a:1", id=1, state="starting", labels={"rack": "r7"}):
        assert [each.worker for each in await cordon(etcd, where=rack)] == [name(1)]
        unsure = await run("cordon", "-w", "model=llama", "--yes", "--dry-run", etcd=cluster.endpoints, status=5)
        assert unsure.out.count("may or may not match") == 2
    assert [each.changed for each in await uncordon(etcd, where=rack)] == [True] and cluster.keys("v1/marks/") == []


async def test_actions_by_scope_pass_over_the_departed_whose_marks_can_be_pruned(cluster, etcd):
    await write(etcd, worker(1) | mark(2, taints=["a"]) | mark(3, cordoned=True, gone_since=1.0))
    await write(etcd, worker(4) | mark(4, taints=["a"], gone_since=1.0))
    for results in (await taint(etcd, scope="prod", add={"b"}), await cordon(etcd, scope="prod", force=True)):
        assert [(each.worker, each.error) for each in results] == [(name(1), ""), (name(4), "")]
    await write(etcd, gone(worker(4)))
    assert [each.worker for each in await prune_marks(etcd) if each.changed] == [name(3)]
    assert (await run("marks", "prune", "--older-than", "0", etcd=cluster.endpoints)).out.count("pruned") == 2
    assert cluster.keys("v1/marks/") == [key("marks", 1).decode()]


async def test_an_edit_keeps_the_fields_that_it_does_not_know(etcd):
    await write(etcd, workers([1, 2]) | mark(1, later={"a": 1.50}, cordoned=True, holds={"theirs": {"ticket": 7}}))
    await taint(etcd, name(1), add={"a"})
    await cordon(etcd, name(1))
    now = json.loads((await stored(etcd))[key("marks", 1)])
    assert (now["later"], now["holds"]["theirs"]) == ({"a": 1.5}, {"ticket": 7})
    await uncordon(etcd, name(1))
    await taint(etcd, name(1), set=())
    assert json.loads((await stored(etcd))[key("marks", 1)])["later"] == {"a": 1.5}


async def test_a_broadcast_that_misses_a_worker_is_not_ok(etcd):
    async def call(_):
        pass

    await write(etcd, workers([1, 2]) | mark(2, cordoned=True))
    async with watch(etcd) as fleet:
        options = [{}, {"allow_missed": True}, {"include_resting": True}]
        assert [(await broadcast(fleet, call, **each)).ok for each in options] == [False, True, True]


@pytest.mark.parametrize("fault", ["wipe", "wipe and overtake", "restore", "restore, overtake and compact"])
async def test_a_worker_keeps_its_marks_when_etcd_loses_them(cluster, etcd, fault):
    with Wire(cluster.endpoints) as wire:
        async with connect(wire.address, timing=QUICK) as theirs, registered(theirs, id=1) as me:
            async with connect(cluster.endpoints, timing=QUICK) as own, watch(own) as fleet:
                cluster.back_up()
                await taint(etcd, me.name, add={"theirs"})
                await cordon(etcd, me.name, reason="ECC errors", force=True)
                await me.wait_for(lambda me: me.mark and me.mark.cordoned)
                await live_with(fleet, 0)
                seen = record(fleet)
                wire.cut()
                cluster.wipe() if "wipe" in fault else cluster.restore()
                cluster.start()
                await until(fleet, lambda s: s.status == "live" and len(seen) > 1)
                for step in range(10 * ("overtake" in fault)):
                    await write(etcd, {b"elsewhere": b"%d" % step})
                if "compact" in fault:
                    cluster.compact()
                wire.mend()
                await eventually(lambda: cluster.keys("v1/marks/") and not cluster.keys("v1/instances/"))
                assert (await holds(etcd, 1))["worker"].reason == "ECC errors"
                assert not any(each.workers for each in seen)
                await uncordon(etcd, me.name)
                assert (await live_with(fleet, 1)).workers[me.name].runtime_config.taints == {"theirs"}


@pytest.mark.parametrize("meanwhile", ["", "compact", "expire and compact"])
async def test_an_uncordon_that_a_worker_missed_still_counts(cluster, etcd, meanwhile):
    with Wire(cluster.endpoints) as wire:
        async with connect(wire.address, timing=QUICK) as theirs, registered(theirs) as me, watch(etcd) as fleet:
            await cordon(etcd, me.name, force=True)
            await me.wait_for(lambda me: me.mark)
            wire.cut()
            await uncordon(etcd, me.name)
            if "expire" in meanwhile:
                cluster.ctl("lease", "revoke", *cluster.leases())
            if "compact" in meanwhile:
                cluster.compact()
            wire.mend()
            await me.wait_for(lambda me: me.status == "registered" and not me.mark)
            await live_with(fleet, 1)


async def test_a_headless_member_keeps_its_group_out_after_a_wipe(cluster, etcd):
    async with AsyncExitStack() as stack:
        for rank in (0, 1):
            place = Membership("g", rank, 2, headless=bool(rank))
            await stack.enter_async_context(registered(etcd, rank, id=rank, group=place))
        await cordon(etcd, name(1), force=True)
        fleet = await stack.enter_async_context(watch(etcd))
        await eventually(lambda: "mark_revision" in cluster.ctl("get", key("lifecycle", 1).decode()))
        seen = record(fleet)
        cluster.wipe()
        cluster.start()
        await until(fleet, lambda s: len(seen) > 1 and len(s.excluded) == 2 and s.status == "live")
        assert not any(each.workers for each in seen)


class Foreign:
    """A worker that writes its own records under its own lease, as Dynamo's do."""

    async def start(self, etcd):
        self.link = await etcd.link()
        self.lease = (await self.link.grant(60)).id
        await self.put(worker(1, taints=["own"]))
        return self

    async def put(self, records):
        await self.link.txn(ops.put(each, value, self.lease) for each, value in records.items())


async def test_a_foreign_worker_that_withdraws_while_cordoned_stays_withdrawn(etcd):
    await Foreign().start(etcd)
    await cordon(etcd, "1", force=True)
    await write(etcd, gone(instance(1)))
    await uncordon(etcd, "1")
    assert list(await stored(etcd)) == [key("mdc", 1)]


async def test_serve_puts_back_what_a_foreign_worker_undoes_and_until_then_the_truth_is_shown(cluster, etcd):
    foreign = await Foreign().start(etcd)
    await taint(etcd, "1", add={"theirs"})
    await cordon(etcd, "1", force=True)
    await foreign.put(worker(1, taints=["new"]))
    for arguments, status in ((["ls"], 0), (["explain", "1"], 0), (["doctor"], 1)):
        assert "frontends still route to it" in (await run(*arguments, etcd=cluster.endpoints, status=status)).out
    async with served(cluster.endpoints, timing=QUICK), watch(etcd) as fleet:
        mended = await until(fleet, lambda s: not s.excluded[name(1)].exposed)
        assert mended.excluded[name(1)].worker.runtime_config.taints == {"new", "theirs"}
        await write(etcd, gone(mark(1)))  # All that the uncordon of release 0.1.0 does.
        await live_with(fleet, 1)
        await taint(etcd, "1", add={"theirs"})
        await foreign.put(card(1))
        await until(fleet, lambda s: s.workers[name(1)].runtime_config.taints == {"theirs"})
        await foreign.link.revoke(foreign.lease)
        await eventually(lambda: cluster.keys() == [])


async def test_a_foreign_workers_cordon_from_0_1_0_is_lifted(etcd):
    foreign = await Foreign().start(etcd)
    await write(etcd, gone(instance(1)))
    await foreign.put(mark(1, cordoned=True, instance=instance(1)[key("instances", 1)].decode()))
    await cordon(etcd, "1", hold="new")
    await uncordon(etcd, "1")
    assert await stored(etcd) == worker(1, taints=["own"])


async def test_a_cordon_says_when_no_server_would_keep_a_foreign_worker_out(cluster, etcd):
    await Foreign().start(etcd)
    assert "no `rollbook serve`" in (await cordon(etcd, "1", force=True))[0].note
    async with served(cluster.endpoints):
        await eventually(lambda: someone_keeps_marks(etcd))
        assert [each.note for each in await cordon(etcd, "1")] == [""]


@pytest.mark.parametrize("size", [1, 300])
async def test_a_hold_that_was_free_is_checked_again_if_its_worker_returns_meanwhile(etcd, monkeypatch, size):
    for number in range(1, size + 1):
        await write(etcd, worker(number) | mark(number, cordoned=True, holds={"theirs": {}}))
    commit, last = holding._MarkWriter._commit, max(map(name, range(1, size + 1)))

    async def commit_late(*arguments):
        monkeypatch.undo()
        await uncordon(etcd, last)
        return await commit(*arguments)

    monkeypatch.setattr(holding._MarkWriter, "_commit", commit_late)
    with pytest.raises(WouldEmpty):
        await cordon(etcd, scope="prod", hold="ours")
    assert not any(b"ours" in record for record in (await stored(etcd)).values())


@pytest.mark.parametrize("url", ["http://worker-1:8000", "worker-1:8000/v1/"])
async def test_a_cordon_is_lifted_by_url_while_its_worker_is_away(etcd, url):
    for number in (1, 2):
        async with registered(etcd, number) as me:
            await cordon(etcd, me.name, force=True)
    await uncordon(etcd, url)
    assert list(joined(await stored(etcd)).excluded) == [me.name]


@pytest.mark.parametrize("wrong", [{"dry_run": None}, {"scope": None}, {"older_than": "1d"}, {"older_than": -1}])
async def test_a_prune_refuses_what_it_could_misread(etcd, wrong):
    await write(etcd, records := mark(1, cordoned=True, gone_since=1))
    with pytest.raises((TypeError, InvalidInput), match=next(iter(wrong))):
        await prune_marks(etcd, **wrong)
    assert await stored(etcd) == records
