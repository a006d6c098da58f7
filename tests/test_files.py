"""A file that follows the fleet, its reloads, and what drains hear of it. The router is a stand-in."""

import shlex
from contextlib import asynccontextmanager
from dataclasses import replace

import anyio
import pytest
from aiohttp import web

from rollbook.discovery import Unreachable
from rollbook.discovery._support.http import serving_http
from rollbook.discovery._support.resolving import Server
from rollbook.discovery._support.tasks import background
from rollbook.watchers import connect_relay, frontends, uncordon, watch
from rollbook.watchers.driving.file import Output, keep_file
from rollbook.watchers.outputs import hosts
from rollbook.watchers.outputs.feeds import FEEDS, Format
from rollbook.watchers.outputs.options import STAMP, RenderOptions
from rollbook.watchers.testing import MemoryFleet
from tests.rig.draining import draining, idle_worker
from tests.rig.ports import free_port
from tests.rig.processes import rollbook, run
from tests.rig.serving import served
from tests.rig.timing import QUICK
from tests.rig.waiting import eventually

TIMING = replace(QUICK, reload_pause=0.05, settle=0.02, load_timeout=0.2)
COUNT = Format(lambda snapshot, _: f"{len(snapshot.workers)} {STAMP}")


class Kept:
    """Its command loads the file by copying it, unless the file `fails` or `ignores` is there."""

    def __init__(self, folder):
        self.folder, self.path, self.warnings, self.shown = folder, folder / "file", [], []
        self.command = (
            f"cd {shlex.quote(str(folder))}; echo >> reloads; test ! -e fails &&"
            ' { test -e ignores || { cp "$ROLLBOOK_FILE" draft && mv draft loaded; } }'
        )

    def text(self, name):
        return path.read_text() if (path := self.folder / name).exists() else ""

    @property
    def reloads(self):
        return len(self.text("reloads"))

    async def loads(self, count):
        await eventually(lambda: self.text("loaded").startswith(f"{count} "))

    async def has_seen(self, fleet):
        await eventually(lambda: self.shown and self.shown[-1].revision == fleet.current.revision)

    @asynccontextmanager
    async def keeping(self, source, format=COUNT, confirm=None, timing=TIMING, is_sole_way_in=False):
        self.shown.clear()
        output = Output(self.path, format, RenderOptions(), self.command, confirm, is_sole_way_in)
        async with watch(source) as fleet, background() as tasks:
            tasks.start_soon(keep_file, fleet, output, self.warnings.append, self.shown.append, timing)
            await eventually(lambda: self.shown)
            yield

    @asynccontextmanager
    async def telling_stamps(self):
        async def tell(_):
            return web.Response(text=self.text("loaded").partition(" ")[2])

        app = web.Application()
        app.router.add_get("/", tell)
        async with serving_http(app, "127.0.0.1:0") as address:
            yield f"http://{address}"


@pytest.fixture
def kept(tmp_path):
    return Kept(tmp_path)


async def test_changes_share_a_reload_and_an_unchanged_file_causes_none(kept):
    fleet = MemoryFleet()
    async with kept.keeping(fleet, timing=replace(TIMING, reload_pause=0.5)):
        for _ in range(20):
            name = fleet.add("llama")
            await anyio.sleep(0)
        await kept.loads(20)
        fleet.update(name, taints={"a"})
        await kept.has_seen(fleet)
    async with kept.keeping(fleet):
        assert (kept.reloads, kept.warnings) == (2, [])


async def test_a_reload_that_was_cut_short_is_run_by_the_next_process(kept):
    fleet, command = MemoryFleet(), kept.command
    kept.command = "exec sleep 60"
    async with kept.keeping(fleet, timing=replace(TIMING, reload_timeout=0.5)):
        assert "did not end within 0.5 s" in kept.warnings[0] and kept.path.exists()
    kept.command = command
    fleet.cordon(fleet.add("llama"))
    async with kept.keeping(fleet):
        await kept.loads(0)


async def test_a_view_that_was_never_live_replaces_no_file_and_an_outage_empties_none(kept):
    fleet = MemoryFleet()
    fleet.add("llama")
    fleet.disconnect()
    kept.path.write_text("newer")
    async with kept.keeping(fleet):
        assert (kept.text("file"), kept.reloads) == ("newer", 0)
        fleet.reconnect()
        await kept.loads(1)
        fleet.disconnect()
        await eventually(lambda: kept.shown[-1].status == "stale")
        assert kept.text("file") == kept.text("loaded") and kept.reloads == 1


async def test_a_first_view_that_is_empty_waits_for_the_workers_of_a_wiped_etcd(kept):
    kept.path.write_text("older")
    async with kept.keeping(MemoryFleet(), timing=replace(TIMING, heartbeat=0.2, ping_timeout=0, longest_backoff=0)):
        assert kept.text("file") == "older"
        await kept.loads(0)


@pytest.mark.parametrize("is_sole_way_in", [True, False])
async def test_drains_wait_for_an_absent_router_only_if_it_may_run_elsewhere(etcd, kept, is_sole_way_in):
    keeping = kept.keeping(etcd, confirm=f"http://127.0.0.1:{free_port()}", is_sole_way_in=is_sole_way_in)
    async with idle_worker(etcd) as me, keeping, draining(etcd, me.id) as watched:
        await eventually(lambda: kept.warnings)
        assert "nothing listens" in kept.warnings[0]
        if not is_sole_way_in:
            await watched.waits_for(f"router file {kept.path}")
            return
        assert (await watched.ends()).phase == "idle"
        good = kept.text("file")
        (kept.folder / "fails").touch()
        await uncordon(etcd, me.id)
        await eventually(lambda: "last good" in kept.warnings[-1] and kept.text("file") == good)


async def test_a_host_name_is_looked_up_again_when_its_worker_restarts(kept, monkeypatch):
    async def resolve(name, timeout):
        if not name.startswith("pod:"):
            raise Unreachable(name)
        return [Server(name, "[::1]:1"), Server(name, f"{address}:1")]

    monkeypatch.setattr(hosts, "resolve", resolve)
    fleet, address = MemoryFleet(), "127.0.0.7"
    name, lost = fleet.add("llama", url="http://pod:8000"), fleet.add("llama", url="http://lost:8000")
    async with kept.keeping(fleet, FEEDS["nginx"]):
        assert "server 127.0.0.7:8000 " in kept.text("loaded")
        address = "127.0.0.8"
        fleet.update(name, restarted=True)
        await eventually(lambda: "server 127.0.0.8:8000 " in kept.text("loaded"))
        assert kept.warnings == [f"{lost} is left out: lost doesn't resolve"]
        fleet.remove(name)
        fleet.remove(lost)
        await eventually(lambda: "/models/llama/v1/ { return 503; }" in kept.text("loaded"))


async def test_a_start_during_an_outage_of_dns_empties_no_file(kept, monkeypatch):
    async def resolve(name, timeout):
        if is_down:
            raise Unreachable(name)
        return [Server(name, "127.0.0.7:1")]

    monkeypatch.setattr(hosts, "resolve", resolve)
    fleet, is_down = MemoryFleet(), True
    fleet.add("llama", url="http://pod:8000")
    kept.path.write_text("older")
    async with kept.keeping(fleet, FEEDS["nginx"]):
        assert kept.text("file") == "older" and "host name resolves" in kept.warnings[-1]
        is_down = False
        await eventually(lambda: "server 127.0.0.7:8000 " in kept.text("loaded"))


@pytest.mark.parametrize("fault", ["fails", "ignores"])
async def test_a_reload_that_fails_or_loads_nothing_puts_the_file_back_and_confirms_nothing(etcd, kept, fault):
    async with idle_worker(etcd) as me, kept.telling_stamps() as url, kept.keeping(etcd, confirm=url):

        async def has_confirmed():
            return [each for each, _ in await frontends(etcd) if each.applied]

        await eventually(has_confirmed)
        good = kept.text("loaded")
        (kept.folder / fault).touch()
        async with draining(etcd, me.id) as watched:
            await eventually(lambda: kept.reloads >= 3 and kept.text("file") == good)
            await watched.waits_for(f"router file {kept.path}")
            assert len(kept.warnings) == 1 and "last good" in kept.warnings[0]
            (kept.folder / fault).unlink()
            assert (await watched.ends()).phase == "idle" and kept.text("loaded").startswith("0 ")


@pytest.mark.slow
@pytest.mark.parametrize("through_relay", [False, True])
async def test_a_writer_that_stops_before_its_router_has_let_go_leaves_no_proof(
    cluster, etcd, kept, monkeypatch, through_relay
):
    monkeypatch.setenv("ETCD_LEASE_TTL", "2")
    stop = anyio.Event()

    async def keep(source):
        async with kept.keeping(source):
            await stop.wait()

    async with idle_worker(etcd) as me, served(cluster.endpoints) as serving, connect_relay(serving.grpc) as relay:
        async with background() as tasks:
            tasks.start_soon(keep, relay if through_relay else etcd)
            await kept.loads(1)
            (kept.folder / "fails").touch()
            async with draining(etcd, me.id) as watched:
                await watched.waits_for("router file")
                stop.set()
                assert "vanished" in (await watched.ends()).note


@pytest.mark.slow
async def test_a_routers_driver_waits_for_etcd_and_for_a_relay(tmp_path):
    away = f"127.0.0.1:{free_port()}"
    with (
        rollbook("push", "--to", f"http://{away}", "--state", tmp_path / "state", etcd=away) as push,
        rollbook("watch", "--output", tmp_path / "out", "--reload", "true", etcd=away) as writer,
        rollbook("watch", "--output", tmp_path / "out", "--reload", "true", "--relay", away) as relayed,
    ):
        for each in push, writer, relayed:
            await each.says("waiting for the fleet")
        await run(
            "push", "--to", f"http://{away}", etcd=away, env={"ETCD_STARTUP_CONNECT_TIMEOUT_SECONDS": "1"}, status=3
        )
        assert [each.popen.poll() for each in (push, writer, relayed)] == [None] * 3


@pytest.mark.slow
async def test_options_that_make_no_sense_are_refused(cluster, tmp_path):
    (template := tmp_path / "t.j2").write_text("{{ workers | tojson }}")
    output = ["--output", tmp_path / "out"]
    for message, *arguments in [
        ("--reload needs --output", "watch", "--reload", "true"),
        ("not both", "watch", *output, "--feed", "nginx", "--template", template),
        ("overwrite the template", "watch", "--output", template, "--template", template),
        ("--listen is only for", "watch", *output, "--listen", "127.0.0.1:80"),
        ("HOST:PORT", "watch", *output, "--feed", "nginx", "--listen", "a;b:80"),
        ("{{ stamp }}", "watch", *output, "--template", template, "--confirm", "http://127.0.0.1:1"),
        ("can't be written", "watch", "--output", tmp_path / "no/out"),
        ("no credentials", "push", "--to", "http://me:secret@127.0.0.1:1"),
        ("prefer", "push", "--to", "http://127.0.0.1:1", "--where", "prefer=a:1"),
    ]:
        error = (await run(*arguments, etcd=cluster.endpoints, status=2)).err
        assert message in error and "secret" not in error
    assert list(tmp_path.iterdir()) == [template]
