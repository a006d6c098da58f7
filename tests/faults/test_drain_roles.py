"""Drains on a secured etcd: with the roles that the docs give, and with those of release 0.1.0."""

import shlex
import signal
import time
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from types import SimpleNamespace

import pytest

from rollbook.discovery._support.timing import DEFAULT_TIMING
from rollbook.watchers import connect_relay, frontends, uncordon, watch
from rollbook.watchers.routing import pool
from tests.rig.pools import url_of
from tests.rig.processes import finish, rollbook
from tests.rig.roles import PASSWORD, as_user, login, with_passwords
from tests.rig.standins import Vllm
from tests.rig.timing import QUICK
from tests.rig.waiting import eventually, live_with

pytestmark = pytest.mark.slow

COMPLAINT = "`rollbook doctor` gives the grant"


@contextmanager
def with_old_roles(version):
    with with_passwords(version) as cluster:
        for role in ("worker", "frontend", "operator"):
            cluster.ctl(f"--user=root:{PASSWORD}", "role", "revoke-permission", role, "--prefix", "v1/frontends/")
        yield cluster


@asynccontextmanager
async def deployed(cluster):
    """A sidecar, a server, and a pool each on etcd and on that server. Every one has its own role."""

    def start(user, *arguments):
        return rollbook(*arguments, etcd=cluster.endpoints, env=login(user))

    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        engine = await enter(Vllm().listening())
        sidecar = stack.enter_context(start("worker", "register", "--url", engine.url, "--endpoint", "prod.a.b"))
        server = stack.enter_context(start("frontend", "serve", "--grpc", "127.0.0.1:0"))
        relay = await enter(connect_relay((await server.says("gRPC on")).partition(",")[0]))
        pools = []
        for source in (relay, await enter(as_user(cluster, "frontend"))):
            fleet = await enter(watch(source, "prod"))
            pools.append(await enter(pool(fleet, url_of, close_timeout=0)))
            await live_with(fleet, 1)
        operator = await enter(as_user(cluster, "operator"))
        yield SimpleNamespace(
            start=start, url=engine.url, sidecar=sidecar, server=server, pools=pools, fleet=fleet, operator=operator
        )


async def test_with_the_old_roles_all_keeps_working_and_says_so_once(version, caplog):
    with with_old_roles(version) as cluster:
        async with deployed(cluster) as site:
            drained = await finish(site.start("operator", "drain", site.url, "--yes"), status=5)
            assert (drained.out + drained.err).count(COMPLAINT) == 1 and "may still be busy" in drained.out
            assert not site.fleet.current.workers
            await uncordon(site.operator, site.url)
            for workers in site.pools:
                async with workers.acquire(timeout=30) as ticket:
                    assert ticket.client == site.url
            site.sidecar.signal(signal.SIGTERM)
            assert await site.sidecar.exits() == 0 and "in place of the frontends' reports" in site.sidecar.err
            await live_with(site.fleet, 0)
            assert site.server.popen.poll() is None
            said = {"sidecar": site.sidecar.err, "serve": site.server.err, "pool": caplog.text}
            assert {who: text.count(COMPLAINT) for who, text in said.items()} == dict.fromkeys(said, 1), said


async def test_a_drain_allows_for_frontends_that_their_role_keeps_off_the_list():
    with with_old_roles("3.5") as cluster:
        grant = "role", "grant-permission", "operator", "--prefix", "read", "v1/frontends/"
        cluster.ctl(f"--user=root:{PASSWORD}", *grant)
        async with deployed(cluster) as site:
            started = time.monotonic()
            await finish(site.start("operator", "drain", site.url, "--yes"))
            assert time.monotonic() - started > DEFAULT_TIMING.blind_wait


async def test_the_grant_that_doctor_prints_is_what_the_old_roles_lack(version):
    async def finding(cluster):
        told = await finish(rollbook("doctor", "--json", etcd=cluster.endpoints, env=login("frontend")))
        return next(" ".join(map(str, each.values())) for each in told.json["findings"] if each["check"] == "frontends")

    with with_old_roles(version) as cluster:
        grant = (await finding(cluster)).partition("`etcdctl ")[2].partition("`")[0]
        async with as_user(cluster, "frontend", timing=QUICK) as etcd, watch(etcd) as fleet, pool(fleet, url_of):
            cluster.ctl(f"--user=root:{PASSWORD}", *shlex.split(grant.replace("ROLE", "frontend")))
            assert "can be announced" in await finding(cluster)
            await eventually(lambda: frontends(etcd), 20)  # It needs no restart.
            assert [each.kind for each, _ in await frontends(etcd)] == ["pool"]


async def test_with_the_documented_roles_a_drain_is_proved(version, caplog):
    with with_passwords(version) as cluster:
        async with deployed(cluster) as site:
            tickets = [await workers.checkout(timeout=30) for workers in site.pools]
            command = site.start("operator", "drain", site.url, "--yes")
            with command:
                await command.says("has a request there")
                for ticket in tickets:
                    ticket.release()
                assert await command.exits() == 0 and "idle" in command.out and not command.err
            await uncordon(site.operator, site.url)
            ticket = await site.pools[0].checkout(timeout=30)
            site.sidecar.signal(signal.SIGTERM)
            await site.sidecar.says("has a request there")
            ticket.release()
            assert await site.sidecar.exits() == 0
            assert "v1/frontends/" not in site.sidecar.err + site.server.err + caplog.text
