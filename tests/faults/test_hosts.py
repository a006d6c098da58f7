"""rollbook as a guest in someone's process: cancelled, forked, leaned on, and in odd surroundings."""

import asyncio
import gc
import os
import socket
import sys
import tracemalloc

import anyio
import pytest
from anyio import to_thread

from rollbook.discovery import RollbookError, connect
from rollbook.discovery._support.tasks import background
from rollbook.watchers import watch
from tests.rig.cluster import Cluster
from tests.rig.ports import free_port
from tests.rig.processes import Process, finish, run
from tests.rig.records import card, name, registered, worker, workers, write
from tests.rig.serving import served
from tests.rig.waiting import eventually, until
from tests.rig.wire import Wire


def sockets():
    gc.collect()  # grpc.aio keeps a cancelled call, and with it the socket, in a reference cycle.
    return sum(os.path.realpath(entry.path).count("socket:") for entry in os.scandir("/proc/self/fd"))


async def back_to(tasks, open_sockets, cluster):
    await eventually(lambda: asyncio.all_tasks() <= tasks)
    await eventually(lambda: sockets() <= open_sockets)
    await eventually(lambda: cluster.watchers() <= 0)  # Before 3.5.22, etcd can count one ending twice.


async def everything(address, entered=None):
    async with connect(address) as etcd, watch(etcd) as fleet, registered(etcd, ttl=2):
        async for _ in fleet:
            if entered:
                break


async def cancel_by_scope(work, delay):
    with anyio.move_on_after(delay):
        await work


async def cancel_by_task(work, delay):
    task = asyncio.create_task(work)
    await anyio.sleep(delay)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


@pytest.mark.parametrize("cancel", [cancel_by_scope, cancel_by_task])
@pytest.mark.parametrize("stride", [6, pytest.param(1, marks=pytest.mark.slow)])
async def test_cancellation_at_any_point_leaves_nothing(cluster, etcd, cancel, stride):
    await write(etcd, workers(range(1, 301), "other.llama.generate"))
    await everything(cluster.endpoints, entered=True)
    tasks, open_sockets = asyncio.all_tasks(), sockets()
    for step in range(0, 60, stride):  # Through connecting, listing, granting, writing and reading.
        await cancel(everything(cluster.endpoints), step * 0.0005)
        assert not any("/prod/" in key for key in cluster.keys("v1/instances/"))
    await cancel(everything(f"127.0.0.1:{free_port()}"), 0.2)  # In a backoff.
    with Wire(cluster.endpoints) as wire:
        wire.freeze()
        await cancel(everything(wire.address), 0.2)
    await back_to(tasks, open_sockets, cluster)


@pytest.mark.parametrize("count", [100, pytest.param(2000, marks=pytest.mark.slow)])
async def test_watches_opened_and_closed_leave_nothing(cluster, etcd, count):
    tasks, open_sockets = asyncio.all_tasks(), sockets()
    for _ in range(count):
        async with watch(etcd, "quiet"):
            pass
    await back_to(tasks, open_sockets, cluster)


@pytest.mark.slow
async def test_a_reader_that_stalls_or_raises_affects_no_other_and_memory_is_flat(etcd):
    async def churn(steps):
        for step in steps:
            await write(etcd, card(1, taints=[str(step % 100)], max_num_seqs=step % 7))
        await until(fleet, lambda s: s.workers[name(1)].runtime_config.max_num_seqs == step % 7)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    await write(etcd, worker(1))
    async with watch(etcd) as fleet, watch(etcd) as stalled:
        await anext(never_again := aiter(stalled))
        with pytest.raises(ZeroDivisionError):
            async with watch(etcd) as raising:
                await raising.wait_for(lambda s: 1 / 0)
        tracemalloc.start()
        try:
            warm, later = await churn(range(800)), await churn(range(800, 2300))
        finally:
            tracemalloc.stop()
        assert later - warm < 300_000
        assert await anext(never_again) is fleet.current


FORKS = """
import os, sys
from rollbook.discovery import ModelCard, RollbookError
from rollbook.watchers import sync

with sync.connect(sys.argv[1]) as etcd, sync.register(etcd, "a.b.c", ModelCard(name="m"), url="http://a:1") as me:
    if (child := os.fork()) == 0:
        try:
            me.set_taints({"child"})
        except RollbookError as error:
            print(error, flush=True)
    else:
        os.waitpid(child, 0)
        with sync.watch(etcd) as fleet:
            print("parent:", me.set_taints({"parent"}), len(fleet.current.workers))
if child == 0:  # It has left both blocks, which are the parent's.
    print("child: left", flush=True)
    os._exit(0)  # As multiprocessing does.
"""


async def test_use_after_a_fork_is_an_error_and_harms_no_parent(cluster):
    result = await finish(Process(sys.executable, "-c", FORKS, cluster.endpoints))
    assert "before a fork" in result.out and "child: left\nparent: True 1" in result.out


async def test_a_child_connects_unless_it_was_forked_while_connected_and_then_says_so(cluster):
    async with served(cluster.endpoints) as serving:
        result = await finish(Process(sys.executable, "tests/programs/forking.py", cluster.endpoints, serving.grpc))
    assert result.out.splitlines() == ["before works"] * 3 + ["while names the fork"] * 6 + ["after works"] * 3


OTHER_CHANNEL = """
import os, sys, grpc
from rollbook.watchers import sync

(theirs := grpc.insecure_channel(sys.argv[1])).unary_unary("/etcdserverpb.Maintenance/Status")(b"")
if os.fork() == 0:
    try:
        with sync.connect(sys.argv[1], timeout=5):
            print("works", flush=True)
    except Exception as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""


async def test_a_child_names_the_fork_if_another_library_was_using_grpc(cluster):
    assert "was forked" in (await finish(Process(sys.executable, "-c", OTHER_CHANNEL, cluster.endpoints))).out


async def test_use_from_another_loop_is_an_error(etcd):
    async def elsewhere():
        async with watch(etcd):
            pass

    with pytest.raises(RollbookError, match="another event loop"):
        await to_thread.run_sync(asyncio.run, elsewhere())
    async with background(), watch(etcd) as fleet:
        assert fleet.current.status == "live"


async def test_proxy_variables_and_host_names(cluster):
    with Wire(cluster.endpoints) as proxy:
        env = dict.fromkeys(("http_proxy", "https_proxy", "grpc_proxy"), f"http://{proxy.address}") | {"no_proxy": ""}
        await run("ls", etcd="http://" + cluster.endpoints.replace("127.0.0.1", "localhost") + "/", env=env)
        assert proxy.accepted == 0


async def test_ipv6(version):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    with Cluster(version, host="[::1]") as on_ipv6:
        await run("ls", etcd=on_ipv6.endpoints)


OTHER_CLIENT = """
import sys
from google.protobuf import descriptor_pb2, descriptor_pool

# What importing any generated etcd client does.
for path, package, message in [("rpc.proto", "etcdserverpb", "RangeRequest"), ("kv.proto", "mvccpb", "KeyValue")]:
    file = descriptor_pb2.FileDescriptorProto(name=path, package=package, message_type=[{"name": message}])
    descriptor_pool.Default().AddSerializedFile(file.SerializeToString())

from rollbook.watchers import sync

with sync.connect(sys.argv[1]) as etcd, sync.watch(etcd) as fleet:
    print(fleet.current.status)
"""


async def test_another_etcd_client_can_be_imported_too(cluster):
    assert (await finish(Process(sys.executable, "-c", OTHER_CLIENT, cluster.endpoints))).out == "live\n"
