import pytest

from rollbook.discovery import InvalidInput, Membership, Parallel, register
from rollbook.watchers import Selector, cordon, uncordon, watch
from rollbook.watchers.monitoring.alarms import Alarms
from rollbook.watchers.routing import NoMatch, UnknownModel, pool
from tests.rig.pools import url_of
from tests.rig.records import (
    ENDPOINT,
    Offline,
    gone,
    instance,
    joined,
    lifecycle,
    mark,
    name,
    record,
    registered,
    worker,
)
from tests.rig.waiting import eventually, live_with

GROUP = f"{ENDPOINT}:g"


def member(number, rank=None, size=3, state="ready", claimed=0, **place):
    place = {"name": "g", "rank": number if rank is None else rank, "size": size, **place}
    return worker(number, max_num_seqs=8) | lifecycle(number, state=state, claimed=claimed, group=place)


WHOLE = member(0) | member(1) | member(2)


@pytest.mark.parametrize(
    "blow, lacks",
    [
        (gone(member(2)), "2 of 3: rank 2 is missing"),
        (member(2, state="unhealthy"), "2 of 3: rank 2 on 127.0.0.1:9 is unhealthy"),
        (member(2, state="paused"), "2 of 3: rank 2 on 127.0.0.1:9 is paused"),
        (mark(2, cordoned=True), "2 of 3: rank 2 on 127.0.0.1:9 is cordoned"),
    ],
)
def test_one_member_withdraws_all_in_the_same_snapshot(blow, lacks):
    fleet = Offline(WHOLE)
    assert len(fleet.view.current.workers) == 3 and fleet.view.current.groups[GROUP].capacity.max_num_seqs == 24
    broken = fleet.write(blow)
    assert broken.workers == {} and broken.groups[GROUP].lacks == lacks and lacks in broken.excluded[name(0)].reason
    assert len(fleet.write(gone(blow) | WHOLE).workers) == 3


@pytest.mark.parametrize(
    "misfit, excluded, reason",
    [
        (member(7, rank=1, claimed=5), 1, f"also claimed by the newer {name(7)}"),
        (member(7, rank=3, size=4), 7, "4 members; rank 0 says 3"),
    ],
)
def test_a_misfit_is_excluded_and_the_rest_serve(misfit, excluded, reason):
    snapshot = joined(WHOLE | misfit)
    assert len(snapshot.workers) == 3 and reason in snapshot.excluded[name(excluded)].reason


def test_members_of_an_older_launch_do_not_fill_a_newer_one():
    snapshot = joined(WHOLE | member(7, rank=0, launch=2))
    assert snapshot.workers == {} and "left from launch 0" in snapshot.excluded[name(1)].reason
    assert snapshot.groups[GROUP].lacks == "1 of 3: rank 1 is missing, rank 2 is missing"


@pytest.mark.parametrize(
    "parallel, world, members",
    [
        (Parallel(dp=4, tp=2), 8, 4),
        (Parallel(dp=2, tp=8, pp=2, ep=32, devices_per_node=8), 32, 4),
        (Parallel(tp=6, pcp=2, devices_per_node=8), 12, 2),
    ],
)
def test_the_expected_members_follow_from_the_parallel_config(parallel, world, members):
    assert (parallel.world_size, Membership("g", 0, parallel=parallel).expected) == (world, members)


def test_a_membership_that_contradicts_itself_is_refused():
    for make in (
        lambda: Parallel(tp=4, ep=3),
        lambda: Membership("g", 0),
        lambda: Membership("g", 0, 3, Parallel(dp=2)),
    ):
        with pytest.raises(InvalidInput):
            make()


async def test_a_headless_member_counts_and_takes_no_traffic(cluster, etcd):
    async with (
        watch(etcd, where=Selector(model="llama")) as fleet,
        registered(etcd, group=Membership("g", 0, 2)) as leader,
    ):
        async with register(etcd, ENDPOINT, None, group=Membership("g", 1, 2, headless=True)) as follower:
            snapshot = await live_with(fleet, 1)
            assert snapshot.groups[GROUP].members == (leader.name, follower.name)
            assert len(cluster.keys("v1/instances/")) == 1
            seen = record(fleet)
            await cordon(etcd, follower.name, force=True)
            await live_with(fleet, 0)
            await uncordon(etcd, follower.name)
            await live_with(fleet, 1)
            assert [each.groups[GROUP].ready for each in seen] == [False, True]
        await live_with(fleet, 0)


def test_each_alarm_is_raised_once_for_each_transition():
    fleet = Offline(WHOLE | worker(8, model="other") | worker(9, model="other"))
    tracker = Alarms(fleet.view.current)

    def raised(records):
        return sorted(alarm[:2] for alarm in tracker.advance(fleet.write(records), fleet.lost))

    broken = [("engine_unhealthy", name(2)), ("group_broken", GROUP), ("role_lost", "llama")]
    assert raised(member(2, state="unhealthy")) == broken
    assert raised(member(2, state="unhealthy") | mark(2, taints=["a"]) | mark(1, cordoned=True)) == []
    assert raised(WHOLE | gone(mark(1))) == []
    assert raised(member(2, state="unhealthy")) == broken
    assert raised(gone(worker(8))) == [("worker_lost", name(8))]
    assert raised(gone(instance(9))) == [("role_lost", "other")]
    assert raised(gone(worker(9))) == []


def test_a_large_group_costs_an_entry_or_two_for_each_member_that_comes():
    size, fleet = 500, Offline()
    for launch in (0, 1):  # The second replaces the first while that is still there.
        changed = 0
        for rank in reversed(range(size)):
            before = fleet.view.current
            after = fleet.write(member(launch * size + rank, rank, size, launch=launch))
            changed += len(after.changes_since(before).entries())
        assert len(after.workers) == size and changed <= 4 * size


async def test_a_pool_follows_a_large_group_at_the_next_pick():
    size, where = 100, Selector(model="llama")
    whole = {key: value for rank in range(size) for key, value in member(rank, size=size).items()}
    fleet = Offline(whole | worker(size, model="other"))
    async with watch(fleet) as watched, pool(watched, url_of) as workers:
        for blow in (member(7, size=size, state="paused"), gone(whole)):
            await eventually(lambda: len(workers.clients) == size + 1)
            assert {workers.pick(where).name for _ in range(size)} == set(map(name, range(size)))
            fleet.write(blow)
            with pytest.raises(NoMatch) as refusal:
                workers.pick(where)
            assert refusal.type is not UnknownModel and workers.pick().name == name(size)
            fleet.write(whole)
            async with workers.acquire(where) as ticket:
                assert ticket.worker.model == "llama"
