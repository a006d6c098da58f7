"""Which workers are kept when a list lacks them, on a clock that the test moves."""

from msgspec.structs import replace

from rollbook.watchers.monitoring.alarms import Alarms
from rollbook.watchers.sources import wipe_grace
from rollbook.watchers.sources.publisher import Publisher
from rollbook.watchers.sources.wipe_grace import WipeGrace
from tests.rig.records import card, contents, gone, instance, joined, lifecycle, manifest, mark, name, worker, workers
from tests.test_groups import GROUP, WHOLE, member


class Source:
    def __init__(self, records):
        self.now, self.found, self.view = 0, {}, Publisher(None)
        self.grace = WipeGrace(15, lambda: self.now)
        self.lists(records, "same")

    def lists(self, records, history="unknown", at=None, away=0):
        self.now = (self.now if at is None else at) - away
        self.grace.interrupt()
        self.now += away
        self.grace.begin_list(self.view.current)
        self.records = records
        return self.publish(dict.fromkeys(self.view.current._names()) | self.join(), history)

    def sees(self, change, at=None):
        self.now = self.now if at is None else at
        before, self.records = self.found, {key: value for key, value in (self.records | change).items() if value}
        after = self.join()
        return self.publish({each: after.get(each) for each in before | after if before.get(each) != after.get(each)})

    def join(self):
        self.found = {key: entry for section in contents(joined(self.records)) for key, entry in section.items()}
        return self.found

    def publish(self, entries, history=None):
        """The ids of the routable workers, with a question mark for each that is unconfirmed."""
        self.grace.note(entries)
        self.view.stage(entries | self.grace.correct(self.view.current, history))
        self.view.publish(1)
        return " ".join(sorted(each.id + "?" * each.unconfirmed for each in self.view.current.workers.values()))


def test_it_takes_most_of_the_fleet_or_a_new_history():
    for kept, history, shown in [
        ([1, 2], "unknown", "1 2"),
        ([1], "unknown", "1 2? 3? 4?"),
        ([1], "same", "1"),
        ([1, 2, 3], "new", "1 2 3 4?"),
    ]:
        assert Source(workers([1, 2, 3, 4])).lists(workers(kept), history) == shown


def test_a_worker_is_kept_until_it_is_wholly_back_or_says_otherwise():
    source = Source(workers([1, 2, 3, 4]))
    assert source.lists(mark(1, taints=["a"])) == source.sees(card(1)) == "1? 2? 3? 4?"
    assert source.sees(instance(1)) == "1 2? 3? 4?"
    assert source.sees(lifecycle(2, state="unhealthy") | mark(3, cordoned=True)) == "1 4?"
    assert source.sees(gone(worker(1)), at=14.9) == "4?" and source.grace.next_deadline == 15
    assert source.sees({}, at=15) == "" and contents(source.view.current) == contents(joined(source.records))


def test_a_link_that_keeps_breaking_does_not_keep_the_dead():
    source = Source(workers([1, 2, 3, 4]))
    shown = [source.lists(worker(1), at=2.5 * step, away=1) for step in range(8)]
    assert shown == ["1 2? 3? 4?"] * 6 + ["1"] * 2


def test_after_a_further_outage_the_workers_get_one_more_moment():
    source = Source(workers([1, 2]))
    assert source.lists({}, at=0) == source.lists({}, at=60, away=59) == source.sees({}, at=62.9) == "1? 2?"
    assert source.lists({}, at=120, away=57) == ""


def test_the_time_that_a_relay_held_a_worker_counts():
    source = Source(workers([1, 2]))
    source.publish({key: replace(each, unconfirmed=True) for key, each in source.found.items()})
    assert source.lists({}, "same", at=10) == "1? 2?" and source.sees({}, at=15) == ""


def test_a_group_is_kept_whole_until_all_are_back():
    source = Source(WHOLE)
    assert source.lists({}) == source.sees(member(0)) == source.lists(member(1)) == "0? 1? 2?"
    assert source.sees(member(2) | mark(2, taints=["a"])) == "0? 1? 2?" and source.view.current.groups[GROUP].ready
    assert source.view.current.workers[name(2)].taints == {"a"}
    assert source.sees(member(0)) == "0 1 2" and contents(source.view.current) == contents(joined(source.records))


def test_a_group_is_let_go_when_a_member_returns_unwell_or_leaves_again():
    for change in (member(1, state="unhealthy"), member(1) | mark(1, cordoned=True), gone(member(0))):
        source = Source(WHOLE)
        assert source.lists(member(0)) == "0? 1? 2?" and source.sees(change) == ""
        assert contents(source.view.current) == contents(joined(source.records))


def test_a_manifest_is_kept_as_a_worker_is_and_is_an_alarm():
    source = Source(worker(1) | manifest("a") | manifest("b"))
    tracker = Alarms(source.view.current)
    source.lists(worker(1), "new")
    assert [alarm.kind for alarm in tracker.advance(source.view.current, ())] == ["manifest_lost"] * 2
    source.sees(manifest("a"))
    assert sorted((each.model, each.unconfirmed) for each in source.view.current.manifests.values()) == [
        ("a", False),
        ("b", True),
    ]
    source.sees({}, at=15)
    assert [each.model for each in source.view.current.manifests.values()] == ["a"]


def test_a_worker_that_is_restored_to_before_its_cordon_stays_out_until_it_speaks():
    for records in (worker(1) | lifecycle(1), WHOLE):
        source = Source(records | mark(1, cordoned=True))
        assert source.lists(records, "new") == source.sees({}, at=14) == ""
        assert source.sees(gone(instance(1)) | mark(1, cordoned=True, reason="kept")) == ""
        assert contents(source.view.current) == contents(joined(source.records))
        assert source.lists(records, "unknown")  # It was uncordoned while the link was down.


def test_a_further_list_does_not_let_in_a_worker_that_is_restored_to_before_its_cordon():
    for records in (worker(1) | lifecycle(1), WHOLE):
        source = Source(records | mark(1, cordoned=True))
        assert source.lists(records, "new") == source.lists(records, at=5) == source.lists(records, "same") == ""
        assert "1" in source.lists(records, at=15)


def test_a_restored_group_is_held_once_however_many_members_were_cordoned(monkeypatch):
    source = Source(WHOLE | mark(0, cordoned=True) | mark(1, cordoned=True) | mark(2, cordoned=True))
    holds, make = [], wipe_grace._Hold
    monkeypatch.setattr(wipe_grace, "_Hold", lambda *args, **more: holds.append(args) or make(*args, **more))
    assert source.lists(WHOLE, "new") == "" and len(holds) == 1
