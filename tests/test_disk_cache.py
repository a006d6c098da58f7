"""Starting from the last view while its source is away."""

import os
import time
from dataclasses import replace

import pytest

from rollbook.discovery import Unreachable, connect
from rollbook.watchers import Selector, connect_relay, watch
from rollbook.watchers.sources.cache_file import CacheFile, Header, Unusable
from tests.rig.ports import free_port
from tests.rig.records import (
    VARIED,
    contents,
    gone,
    joined,
    name,
    record,
    worker,
    write,
)
from tests.rig.serving import served
from tests.rig.timing import QUICK
from tests.rig.waiting import eventually, live_with, until
from tests.rig.wire import Wire

TIMING = replace(QUICK, cache_wait=0.3, cache_pause=0.01)
# On a busy machine, a source that is there must not be taken for a silent one.
PATIENT = replace(TIMING, cache_wait=30)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLBOOK_CACHE_DIR", str(tmp_path / "views"))
    return tmp_path / "views"


async def last_view(connection, *arguments):
    async with connection as source, watch(source, *arguments) as fleet:
        return fleet.current


@pytest.mark.parametrize("fault", ["cut", "freeze"])
async def test_a_watch_starts_stale_from_the_cache_and_goes_on_to_the_truth(cluster, etcd, fault):
    await write(etcd, VARIED)
    with Wire(cluster.endpoints) as wire:
        async with connect(wire.address, timing=PATIENT) as direct, watch(direct, "prod") as fleet:
            await write(etcd, worker(4))
            before = await live_with(fleet, 3)
        getattr(wire, fault)()
        await write(etcd, gone(worker(4)))
        async with connect(wire.address, timing=TIMING) as direct, watch(direct, "prod") as fleet:
            cached, seen = fleet.current, record(fleet)
            assert (cached.status, cached.revision) == ("stale", before.revision) and "disk cache" in cached.error
            assert contents(cached) == contents(before) and 0 < time.time() - fleet.confirmed_at < 60
            assert cached.workers[name(1)].aliases == ("chat",) and hash(cached.workers[name(2)])
            wire.mend()
            await live_with(fleet, 2)
            assert not any(each.unconfirmed for snapshot in seen for each in snapshot.verdicts())


async def test_a_cache_of_anything_else_is_ignored(cluster, etcd, caplog):
    await write(etcd, worker(1))
    with Wire(cluster.endpoints) as wire:
        await last_view(connect(wire.address, timing=PATIENT), "prod")
        wire.cut()
        for address, options, scope in [
            (f"127.0.0.1:{free_port()}", {}, "prod"),
            (wire.address, {"key_prefix": "tenant"}, "prod"),
            (wire.address, {}, "prod.llama"),
        ]:
            caplog.clear()
            with pytest.raises(Unreachable):
                await last_view(connect(address, timeout=0.01, timing=TIMING, **options), scope)
            assert "is not used" in caplog.text
        with pytest.raises(Unreachable):
            await last_view(connect(wire.address, timeout=0.01, cache_dir=""), "prod")
        assert (await last_view(connect(wire.address, timeout=0.01), "prod", Selector(model="llama"))).workers


async def test_a_wiped_etcd_gets_its_grace_and_then_replaces_the_cache(cluster, etcd, folder):
    for number in range(1, 4):
        await write(etcd, worker(number))
    await last_view(connect(cluster.endpoints, timing=PATIENT))
    cluster.kill()
    async with connect(cluster.endpoints, timing=replace(TIMING, wipe_grace=0.2)) as again, watch(again) as fleet:
        seen = record(fleet)
        cluster.wipe()
        cluster.start()
        await live_with(fleet, 0)
        assert any(len(each.workers) == 3 and each.workers[name(1)].unconfirmed for each in seen)
        await eventually(lambda: b"llama" not in next(folder.glob("*.view")).read_bytes())


async def test_serve_and_its_client_start_from_their_caches_and_never_go_back(cluster, etcd, folder, monkeypatch):
    await write(etcd, worker(1))
    address, own = f"127.0.0.1:{free_port()}", folder / "client"
    with Wire(cluster.endpoints) as wire:
        async with served(wire.address, address, PATIENT):
            await last_view(connect_relay(address, cache_dir=""))
        with monkeypatch.context() as uncached:  # So the server's cache stays behind its client's.
            uncached.delenv("ROLLBOOK_CACHE_DIR")
            await write(etcd, worker(2))
            async with served(wire.address, address, PATIENT):
                await last_view(connect_relay(address, cache_dir=own, timing=PATIENT))
        wire.cut()
        assert len((await last_view(connect_relay(address, cache_dir=own))).workers) == 2
        async with served(wire.address, address, TIMING):
            behind = await last_view(connect_relay(address, cache_dir="", timing=TIMING))
            assert (behind.status, len(behind.workers)) == ("stale", 1)
            async with connect_relay(address, cache_dir=own, timing=PATIENT) as relay, watch(relay) as fleet:
                seen = [fleet.current]
                later = record(fleet)
                wire.mend()
                await until(fleet, lambda snapshot: snapshot.status == "live")
                assert {len(each.workers) for each in seen + later} == {2}


async def test_a_folder_that_cant_be_written_is_a_line_in_the_log(cluster, folder, caplog):
    folder.write_text("a file")
    assert (await last_view(connect(cluster.endpoints, timing=PATIENT))).status == "live"
    assert caplog.text.count("can't be cached") == 1


def stored(folder, revision=5, age=0):
    file = CacheFile(folder, "origin")
    header = Header(origin="origin", revision=revision, applied_revision=revision, confirmed_at=time.time() - age)
    file.write(header, joined(VARIED))
    return file


def test_any_damage_is_noticed(folder):
    file = stored(folder)
    whole = file.path.read_bytes()
    assert file.path.stat().st_mode & 0o077 == 0
    flips = (whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :] for place in range(12, len(whole), 37))
    for damaged in (b"", whole[:50], whole[:-1], whole + b"\0", b"[" * 100_000, *flips):
        file.path.write_bytes(damaged)
        with pytest.raises(Unusable):
            file.read(60)
    assert stored(folder).read(60)


def test_an_old_or_foreign_file_is_refused(folder):
    with pytest.raises(Unusable, match="100 s old"):
        stored(folder, age=100).read(60)
    file, other = stored(folder), CacheFile(folder, "other")
    os.utime(file.path, (0, 0))
    with pytest.raises(Unusable, match="old"):
        file.read(60)
    file.path.rename(other.path)
    with pytest.raises(Unusable, match="another source"):
        other.read(60)


def test_a_process_that_is_behind_does_not_overwrite_a_newer_view(folder):
    stored(folder, revision=5)
    assert stored(folder, revision=4, age=1).read(60)[0].revision == 5
    assert stored(folder, revision=6, age=1).read(60)[0].revision == 6
    assert stored(folder, revision=2).read(60)[0].revision == 2  # Confirmed since, so etcd has a new history.
