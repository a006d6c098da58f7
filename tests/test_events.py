"""The event log, and the models that a server remembers."""

import time

import pytest

from rollbook.discovery.format.holds import without_expired
from rollbook.discovery.format.records import read_mark
from rollbook.watchers import Selector, clear_marks, cordon, set_weight, taint, uncordon, watch
from rollbook.watchers.fleet.model_reports import model_reports
from rollbook.watchers.monitoring.event_log import EventLog
from rollbook.watchers.monitoring.events import Event, EventQuery
from rollbook.watchers.monitoring.history import History
from rollbook.watchers.monitoring.remote import read_events, read_models
from rollbook.watchers.sources.relay import connect_relay
from tests.rig.records import (
    Offline,
    card,
    gone,
    instance,
    lifecycle,
    manifest,
    mark,
    name,
    registered,
    stored,
    worker,
    write,
)
from tests.rig.serving import served
from tests.rig.waiting import eventually

URL = "http://worker-1:8000"
WORDS = {"exit_status": 137, "time": 1000, "model": "llama", "url": URL}
CRASHED = lifecycle(1, state="gone", last_words=WORDS)


def ours(state="ready", **fields):
    own = lifecycle(1, state=state, **{"url": URL, "incarnation": "a", "restartable": True} | fields)
    return own | card(1) | (instance(1, transport={"http": URL}) if state == "ready" else gone(instance(1)))


class Followed:
    def __init__(self, records=None):
        self.fleet, self.now = Offline(records), time.time()
        self.history = History(self.fleet.view.current, lambda: self.now)

    def sees(self, records):
        before = self.history.events.end
        self.history.advance(self.fleet.write(records), self.fleet.lost, self.fleet.join.unmarked_by)
        return self.history.events.query(after=before)

    def kinds(self, records):
        return [each.alarm or each.kind for each in self.sees(records)]

    def turns(self, status):
        self.fleet.view.set_status(status, "etcd is away")
        self.history.advance(self.fleet.view.current, ())

    @property
    def models(self):
        return self.history.models(self.fleet.view.current)


@pytest.mark.parametrize("earlier", [{}, {"last_words": WORDS | {"time": 900}}])
def test_a_cordoned_engine_that_ends_is_an_alarm_only_if_it_crashed(earlier):
    cordoned = ours(**earlier) | mark(1, cordoned=True)
    assert Followed(cordoned).kinds(ours("gone", **earlier)) == ["state"]
    assert Followed(cordoned).kinds(ours("gone", last_words=WORDS)) == ["crash", "engine_unhealthy"]
    assert "engine_unhealthy" in Followed(ours(**earlier)).kinds(ours("gone", **earlier))


def test_a_crash_a_stop_and_a_lost_host_are_told_apart():
    seen = Followed()
    assert seen.kinds(ours("starting")) == ["join"]
    assert seen.kinds(ours()) == ["state", "model"]
    events = seen.sees(ours("gone", last_words=WORDS))
    assert [each.alarm or each.kind for each in events] == ["crash", "engine_unhealthy", "role_lost"]
    assert {(each.url, each.model) for each in events} == {(URL, "llama")}
    assert events[0].exit_status == 137 and "137 (SIGKILL)" in events[0].message
    assert seen.kinds(CRASHED | gone(card(1))) == []
    assert seen.kinds(ours(last_words=WORDS, incarnation="b")) == ["join", "model"]
    assert seen.kinds(gone(ours())) == ["stop", "role_lost"]
    seen.sees(ours())
    assert seen.kinds(dict(sorted(gone(ours()).items()))) == ["lost", "worker_lost", "role_lost"]
    seen.sees(ours(restartable=False))
    assert seen.sees(ours("gone", restartable=False))[0].kind == "crash"
    assert seen.kinds(gone(ours())) == ["left"]


@pytest.mark.parametrize(
    "out", [ours("draining", counted_for=0), ours("paused", counted_for=0) | mark(1, cordoned=True)]
)
def test_they_are_told_apart_for_a_worker_that_is_out_of_service_too(out):
    expiring = sorted(gone(lifecycle(1) | card(1)).items())
    assert Followed(out).kinds(dict(expiring)) == ["lost"]
    assert Followed(out).kinds(dict(reversed(expiring))) == ["stop"]
    assert Followed(ours("paused")).kinds(dict(expiring)) == ["left"]  # Release 0.1.0 signs off so.


def test_an_engine_that_crashes_before_it_tells_its_model_is_still_a_cause():
    unnamed, seen = lifecycle(1, state="gone", last_words=WORDS | {"model": ""}), Followed(ours())
    seen.sees(gone(ours()))
    assert [each.model for each in seen.sees(unnamed)] == ["llama"] and "137" in seen.models[0].causes[0].reason
    (declared,) = model_reports(Offline(unnamed | manifest()).view.current)
    assert "137 (SIGKILL); it has told no model" in declared.causes[0].reason


def test_a_headless_member_that_crashes_is_its_groups_first_cause():
    place = {"name": "g", "size": 2}
    seen = Followed(ours(group=place | {"rank": 0}) | lifecycle(2, group=place | {"rank": 1, "headless": True}))
    words = {"exit_status": 3, "time": 1000, "group": "prod.llama.generate:g"}
    assert ("crash", "llama") in [
        (each.kind, each.model) for each in seen.sees(lifecycle(2, state="gone", last_words=words))
    ]
    for (llama,) in (seen.models, model_reports(seen.fleet.view.current)):
        assert [each.worker for each in llama.causes] == [name(2), name(1)]


def test_a_model_that_has_had_no_worker_is_down_since_it_was_declared():
    seen = Followed()
    seen.sees(manifest())
    declared = seen.now
    seen.now += 50
    seen.sees(manifest(min_ready=2))
    assert seen.models[0].since == declared
    seen.sees(worker(1))
    seen.sees(gone(worker(1)))
    seen.now += 90000
    assert seen.models[0].since is None


def test_a_hold_that_expires_is_not_laid_to_the_last_editor():
    held = read_mark(*mark(1, cordoned=True, holds={"a": {"until": 5}}, weight=2, edited_by="ann").values())
    assert (without_expired(held, 4).edited_by, without_expired(held, 6).edited_by) == ("ann", "")


def test_a_drain_is_told_step_by_step():
    seen, held = Followed(ours() | worker(2)), {"cordoned": True, "holds": {"fan": {"by": "ann", "reason": "a fan"}}}
    events = seen.sees(mark(1, **held, drain_since=5))
    assert [(each.kind, each.by) for each in events] == [("cordon", "ann"), ("drain", "ann")]
    assert seen.kinds(mark(1, **held, drain_since=5, recount=6)) == ["drain"]
    assert "no request left" in seen.sees(ours(in_flight=0, counted_for=6))[0].message
    seen.now += 50
    assert [each.message for each in seen.sees(gone(mark(1)))] == ["the hold fan of ann has ended"]
    assert seen.history.since(seen.fleet.view.current.get(name(1))) == seen.now


def test_a_model_is_remembered_for_a_day_or_until_it_is_pruned():
    seen = Followed(ours() | worker(2, model="other"))
    seen.sees(gone(ours()))
    down = seen.now
    seen.now += 86000
    llama, _ = seen.models
    assert (llama.ready, llama.since, llama.causes[0].url, llama.causes[0].state) == (False, down, URL, "stop")
    seen.now += 500
    assert [each.name for each in seen.models] == ["other"]
    assert seen.history.forget(lambda _, model: model == "other") == []
    seen.sees(manifest("other") | gone(worker(2)))
    assert seen.kinds(gone(manifest("other"))) == ["manifest", "model"] and seen.models == []


async def test_last_words_list_a_model_with_no_server_and_keep_no_other_from_being_ready():
    fleet = Offline(CRASHED)
    (llama,) = model_reports(fleet.view.current)
    assert (llama.ready, llama.since) == (False, 1000) and "status 137" in llama.causes[0].reason
    assert History(fleet.view.current).events.query()[0].time == 1000
    for where, count in ((Selector(model="llama"), 1), (Selector(model="x"), 0), (Selector(taints={"a"}), 0)):
        async with watch(fleet, "prod", where) as narrow:
            assert len(narrow.current.excluded) == count
    assert model_reports(fleet.write(worker(2, fields={"worker_type": "decode"})))[0].ready


@pytest.mark.parametrize("text", [name(1), "1", URL, "WORKER-1:8000/v1/"])
def test_a_query_by_worker_has_the_gaps_too(text):
    seen = Followed()
    seen.sees(ours() | worker(2))
    assert [each.kind for each in seen.history.events.query(EventQuery(worker=text))] == ["gap", "join"]


def test_a_time_in_which_nothing_was_seen_is_a_gap():
    seen = Followed(ours())
    assert [each.kind for each in seen.history.events.query(EventQuery(since=1, until=2))] == ["gap"]
    seen.turns("stale")
    assert "etcd is away" in seen.history.events.query(EventQuery(since=time.time() + 5))[0].message
    assert seen.kinds(gone(ours()))[:2] == ["gap", "left"]
    assert seen.history.events.query(EventQuery(since=time.time() + 5)) == []


async def test_a_full_log_says_what_it_has_dropped():
    log = EventLog(most=3)
    following = log.follow(after=log.end)
    log.add([Event(kind="join", message="x" * 9000, model=str(number)) for number in range(5)], 1)
    gap, *kept = await anext(following)
    assert "2 events" in gap.message and [(each.number, len(each.message)) for each in kept][-1] == (5, 1025)
    assert [each.kind for each in log.query(EventQuery(model="0"))] == ["gap"]
    assert [each.number for each in log.query(last=2)] == [4, 5] == [each.number for each in log.query(after=3)]
    await following.aclose()


async def test_marks_name_who_set_them_and_a_relay_gives_it_all(cluster, etcd):
    async with served(cluster.endpoints) as serving, connect_relay(serving.grpc) as relay, watch(relay) as fleet:

        async def told(count):
            found = [each async for batch in read_events(relay, EventQuery(model="llama")) for each in batch]
            return len(found) >= count and found

        async with registered(etcd) as me:
            await fleet.wait_for(lambda now: now.workers)
            await taint(etcd, me.name, add=["a"], by="ann")
            await eventually(lambda: told(4))
            await set_weight(etcd, me.name, weight=2, by="bob")
            await cordon(etcd, me.name, force=True, by="cy")
            await eventually(lambda: told(7))
            await uncordon(etcd, me.name, by="di")
            await eventually(lambda: told(9))
            await clear_marks(etcd, me.name, by="ed")
            events = await eventually(lambda: told(11))
            assert not any(b"/marks/" in key for key in await stored(etcd))
            await cordon(etcd, me.name, force=True, by="cy")
            await eventually(lambda: told(13))
        assert (await eventually(lambda: told(14)))[-1].kind == "stop"
        await clear_marks(etcd, me.name)
        assert {(each.kind, each.by) for each in events if each.by} == {
            ("taint", "ann"),
            ("weight", "bob"),
            ("cordon", "cy"),
            ("uncordon", "di"),
            ("taint", "ed"),
            ("weight", "ed"),
        }
        await write(etcd, CRASHED)
        await fleet.wait_for(lambda now: name(1) in now.excluded)
        assert fleet.current.excluded[name(1)] == Offline(CRASHED).view.current.excluded[name(1)]
        (llama,) = await read_models(relay, "prod", Selector())
        assert not llama.ready and llama.causes[0].worker == name(1)


def test_the_members_of_a_large_group_that_only_wait_have_no_events():
    def member(rank, state="ready"):
        return worker(rank) | lifecycle(rank, state=state, group={"name": "g", "rank": rank, "size": 20})

    followed = Followed({key: value for rank in range(20) for key, value in member(rank).items()})
    assert [each.worker for each in followed.sees(member(7, "paused")) if each.kind == "state"] == [name(7)]
