"""Marks on real Dynamo workers behind its real frontend, on an etcd that checks who may touch each lease."""

import json
import re
import subprocess
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

import aiohttp
import pytest

from rollbook.watchers import cordon, taint, uncordon, watch
from rollbook.watchers.fleet.entries import as_worker
from tests.rig.dynamo import Dynamo
from tests.rig.isolation import on_loopback_only
from tests.rig.ports import free_port
from tests.rig.processes import rollbook, run
from tests.rig.programs import dynamo_python, etcd
from tests.rig.roles import PASSWORD, as_user, login, readable, with_passwords
from tests.rig.waiting import eventually, live_with, until

pytestmark = pytest.mark.interop

BACKEND = "dynamo.backend.generate"
DYNAMOS_PREFIXES = "v1/instances/", "v1/mdc/", "v1/event_channels/", "v1/event_sources/"
IN_A_ROW = 30

# A worker's metrics publisher listens on every address.
isolated = on_loopback_only(dynamo_python, partial(etcd, "newest"), partial(etcd, "3.4"))


class Site:
    """Two workers that publish metrics. The tests mark `worker`."""

    def __init__(self, stack, cluster, operator, session):
        self._stack, self.cluster, self.operator, self._session = stack, cluster, operator, session

    def node(self):
        (model := self.cluster.home / "model").mkdir(exist_ok=True)  # A frontend takes only workers with equal cards.
        env = login("dynamo") | {"ETCD_LEASE_TTL": "4", "TMPDIR": str(model), "HOME": str(self.cluster.home)}
        return self._stack.enter_context(Dynamo(self.cluster.endpoints, BACKEND, env))

    async def start(self):
        self.worker, self.other = self.node(), self.node()
        self.id, _ = [await each.ask("serve", taints=["own"]) for each in (self.worker, self.other)]
        self.name = f"{BACKEND}/{self.id}"
        for each in (self.worker, self.other):
            await each.ask("publish_metrics")
        self.fleet = await self._stack.enter_async_context(watch(self.operator))
        await live_with(self.fleet, 2)
        await eventually(lambda: any("v1/event_" in each for each in self.keys_on_lease()))
        return self

    def keys_on_lease(self):
        lease = self.cluster.ctl(f"--user=root:{PASSWORD}", "lease", "timetolive", self.id, "--keys")
        return set(re.findall(r"v1/[^\s\]]+", lease))

    async def cli(self, *arguments, status=0):
        return await run(*arguments, etcd=self.cluster.endpoints, env=login("operator"), status=status)

    def serve(self, user):
        listen = "--grpc", f"127.0.0.1:{free_port()}", "--http", f"127.0.0.1:{free_port()}"
        return rollbook("serve", *listen, etcd=self.cluster.endpoints, env=login(user))

    async def frontend(self, mode):
        """The address of a new frontend, once it answers."""
        await self.node().ask("serve_http", port=(port := free_port()), mode=mode)

        async def answers():
            with suppress(aiohttp.ClientError):
                return await self._request(port) == 200

        await eventually(answers)
        return port

    async def _request(self, port):
        body = {"model": "demo/Model-X", "prompt": "ab", "max_tokens": 1}
        async with self._session.post(f"http://127.0.0.1:{port}/v1/completions", json=body) as response:
            await response.read()
            return response.status

    async def share(self, *frontends):
        """How many requests of a run reach the worker, from each frontend. None may fail."""
        counts = []
        for port in frontends:
            before = await self.worker.ask("served")
            assert {await self._request(port) for _ in range(IN_A_ROW)} == {200}
            counts.append(await self.worker.ask("served") - before)
        return counts

    async def gets_traffic(self, *frontends):
        async def from_all():
            return all(await self.share(*frontends))

        await eventually(from_all)

    async def gets_none(self, *frontends):
        async def from_none():
            return not any(await self.share(*frontends))

        await eventually(from_none)
        assert await from_none()

    async def record(self, kind):
        return json.loads(
            (await readable(self.operator)).get(f"v1/{kind}/dynamo/backend/generate/{self.id}".encode(), "0")
        )

    async def card_has(self, *taints):
        await until(self.fleet, lambda s: as_worker(s.get(self.name)).stored_card.taints == set(taints))


@asynccontextmanager
async def running():
    with with_passwords("newest", dynamo=DYNAMOS_PREFIXES) as cluster:
        said = subprocess.check_output([cluster.binary, "--version"], text=True)
        assert tuple(map(int, re.search(r"(\d+)\.(\d+)\.(\d+)", said).groups())) >= (3, 5, 30)
        async with as_user(cluster, "operator") as operator, aiohttp.ClientSession() as session:
            async with AsyncExitStack() as stack:
                yield await Site(stack, cluster, operator, session).start()


@isolated
async def test_a_marked_worker_keeps_its_lease_and_no_frontend_sends_it_a_request_while_it_is_cordoned():
    async with running() as site:
        frontends = [await site.frontend("RoundRobin"), await site.frontend("KV")]
        await site.gets_traffic(*frontends)
        own_keys = site.keys_on_lease()
        await site.cli("taint", "add", site.id, "canary")
        await site.card_has("canary", "own")
        await site.cli("cordon", site.id)
        await site.gets_none(*frontends)
        assert site.keys_on_lease() == own_keys

        (member,) = site.cluster.members
        renewals = member.metric("etcd_debugging_lease_renewed_total")
        late = await site.frontend("RoundRobin")
        assert await site.share(late) == [0]
        # Five leases, each renewed often enough to have outlasted its TTL.
        await eventually(lambda: member.metric("etcd_debugging_lease_renewed_total") >= renewals + 5 * 3)
        assert site.keys_on_lease() == own_keys and await site.share(late, *frontends) == [0, 0, 0]

        await site.cli("uncordon", site.id)
        await site.gets_traffic(late, *frontends)
        await site.cli("taint", "remove", site.id, "canary")
        await site.card_has("own")
        assert site.keys_on_lease() == own_keys and not await site.record("marks")


@isolated
async def test_a_worker_that_withdraws_while_cordoned_stays_withdrawn():
    async with running() as site:
        frontend = await site.frontend("RoundRobin")
        await cordon(site.operator, site.id)
        await site.worker.ask("sleep")
        await uncordon(site.operator, site.id)
        await until(site.fleet, lambda s: site.name in s.excluded and s.excluded[site.name].state == "incomplete")
        await site.gets_none(frontend)
        await site.worker.ask("wake")
        await site.gets_traffic(frontend)


@isolated
async def test_serve_puts_back_what_a_worker_undoes_and_until_then_the_truth_is_shown():
    async def is_parked():
        return (await site.record("instances"))["type"] == "Cordoned"

    async with running() as site:
        frontends = [await site.frontend("RoundRobin"), await site.frontend("KV")]
        await taint(site.operator, site.id, add={"canary"})
        await cordon(site.operator, site.id)
        with site.serve("frontend"):  # Its role may not write.
            await site.worker.ask("sleep")
            await site.worker.ask("wake")
            await site.worker.ask("set_taints", taints=["new"])
            await site.gets_traffic(*frontends)
            for arguments, status in ((["ls"], 0), (["explain", site.id], 0), (["doctor"], 1)):
                assert "frontends still route to it" in (await site.cli(*arguments, status=status)).out
            await site.card_has("new")

        with site.serve("operator"), site.serve("operator"):
            await site.card_has("canary", "new")
            await site.gets_none(*frontends)
            for round in "ab":
                await site.worker.ask("sleep")
                await site.worker.ask("wake")
                await eventually(is_parked)
                await site.gets_none(*frontends)
                await site.worker.ask("set_taints", taints=[round])
                await site.card_has("canary", round)
            await site.worker.ask("wake")  # With no sleep before it, it finds the placeholder.
            await eventually(is_parked)
            await site.gets_none(*frontends)
            await uncordon(site.operator, site.id)
            await site.gets_traffic(*frontends)

            await cordon(site.operator, site.id)
            await site.worker.ask("stop")
            site.worker.kill()
            await until(site.fleet, lambda s: s.get(site.name) is None)
