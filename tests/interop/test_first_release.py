"""Release 0.1.0 beside today's code, in both directions."""

import json
from contextlib import ExitStack, suppress

import anyio
import pytest

from rollbook.discovery.etcd import ops
from rollbook.discovery.format.holds import holds_of
from rollbook.watchers import cordon, watch
from tests.rig.ports import free_port
from tests.rig.processes import Process, finish
from tests.rig.programs import BIN, first_release
from tests.rig.records import ENDPOINT, manifest, name, stored, worker, write
from tests.rig.standins import Vllm
from tests.rig.waiting import eventually, until

pytestmark = pytest.mark.interop


class Release:
    def __init__(self, folder, cluster):
        self._program, self._env = folder / "rollbook", {"ETCD_ENDPOINTS": cluster.endpoints}

    def start(self, *arguments):
        return Process(self._program, *arguments, env=self._env, cwd="/")

    async def run(self, *arguments, status=0):
        return await finish(self.start(*arguments), status)

    def sidecar(self, engine, number):
        return self.start("register", "--url", engine.url, "--endpoint", ENDPOINT, "--id", number)


@pytest.fixture
def old(cluster):
    return Release(first_release(), cluster)


@pytest.fixture
def new(cluster):
    return Release(BIN, cluster)


def last_seen(watcher):
    """The routable workers with their taints, and the reasons of the cordoned."""
    with suppress(IndexError):
        snapshot = json.loads(watcher.out.split("\n")[-2])
        cordoned = {each["name"]: each["reason"] for each in snapshot["excluded"] if each["state"] == "cordoned"}
        return {each["name"]: each["taints"] for each in snapshot["workers"]}, cordoned


async def test_each_cli_controls_each_sidecar_and_every_watcher_agrees(etcd, old, new):
    await write(etcd, manifest(min_ready=1))
    async with Vllm().listening() as first, Vllm().listening() as second:
        with ExitStack() as stack:
            start = stack.enter_context
            start(old.sidecar(first, 1)), start(new.sidecar(second, 2))
            watchers = [start(each.start("watch", "--json")) for each in (old, new)]
            for server, client in ((old, new), (new, old)):
                relay = f"127.0.0.1:{free_port()}"
                await start(server.start("serve", "--grpc", relay, "--http", "127.0.0.1:0")).says("HTTP on")
                watchers.append(start(client.start("watch", "--json", "--relay", relay)))

            async def all_see(*expected):
                with anyio.move_on_after(25):
                    await eventually(lambda: all(last_seen(each) == expected for each in watchers))
                assert [last_seen(each) for each in watchers] == [expected] * len(watchers)

            await all_see({name(1): [], name(2): []}, {})
            for acting, lifting, target, other in ((new, old, name(1), name(2)), (old, new, name(2), name(1))):
                await acting.run("taint", "add", target, "canary")
                await all_see({target: ["canary"], other: []}, {})
                await acting.run("drain", target, "--reason", "fan")
                await all_see({other: []}, {target: "fan"})
                await lifting.run("cordon", other, status=1)  # It is the last.
                await lifting.run("taint", "set", target)
                await lifting.run("uncordon", target)
                await all_see({target: [], other: []}, {})
            assert not [each for each in await stored(etcd) if b"/marks/" in each]
            assert name(1) in (await old.run("ls")).out and "llama" in (await old.run("models")).out


async def test_the_old_cli_leaves_holds_in_force_and_its_cordon_is_no_scopes_hold(etcd, old, new):
    await write(etcd, worker(1) | worker(2) | worker(3))
    async with watch(etcd) as fleet:
        await cordon(etcd, name(1), hold="script", reason="ECC errors", duration=3600)
        await old.run("taint", "add", name(1), "canary")  # It drops the fields that it doesn't know.
        await old.run("cordon", name(2), "--reason", "fan")
        await new.run("uncordon", "--scope", "prod")
        kept = await until(fleet, lambda s: len(s.excluded) == 2 and s.excluded[name(1)].mark.taints)
        assert [holds_of(kept.excluded[name(each)].mark)["worker"].reason for each in (1, 2)] == ["ECC errors", "fan"]
        assert [each["name"] for each in (await old.run("ls", "--json")).json["workers"]] == [name(3)]


async def test_a_foreign_workers_cordon_is_lifted_by_the_other_release(cluster, etcd, old, new):
    link = await etcd.link()
    lease = (await link.grant(120)).id
    await link.txn(ops.put(each, value, lease) for each, value in worker(1).items())
    await old.run("cordon", "1", "--yes")
    await new.run("uncordon", "1")
    assert await stored(etcd) == worker(1)
    await new.run("cordon", "1", "--yes")
    await old.run("uncordon", "1")
    assert "uncordon it again" in (await new.run("explain", "1")).out
    await new.run("uncordon", "--scope", "prod")
    assert await stored(etcd) == worker(1)
