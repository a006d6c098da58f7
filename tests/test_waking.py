"""Waiters are woken when they should be."""

import asyncio

import anyio

from rollbook.discovery._support.latest import Latest
from rollbook.discovery.etcd.lease_schedule import LeaseSchedule


async def test_leases_that_fall_due_together_are_renewed_together():
    now = anyio.current_time()
    schedule = LeaseSchedule([(now + 600, 3), (now + 0.1, 2), (now, 1)])
    assert await schedule.take_due() == [1, 2]


async def test_a_lease_that_is_due_sooner_wakes_the_schedules_reader():
    schedule = LeaseSchedule([(anyio.current_time() + 600, 1)])
    asyncio.get_running_loop().call_soon(schedule.add, anyio.current_time() + 0.01, 2)
    with anyio.fail_after(10):
        assert await schedule.take_due() == [2]


async def test_a_cancelled_waiter_leaves_the_others_waiting():
    latest = Latest(0)
    leaving, staying = (asyncio.create_task(latest.until(bool)) for _ in range(2))
    await anyio.wait_all_tasks_blocked()
    leaving.cancel()
    latest.set(1)
    assert await staying == 1 and leaving.cancelled()
