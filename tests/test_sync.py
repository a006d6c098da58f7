import threading

import pytest

from rollbook.discovery import InvalidInput, ModelCard, Superseded
from rollbook.watchers import cordon, sync
from tests.rig.records import ENDPOINT

CARD = ModelCard(name="llama")
URL = "http://worker-7:8000"


def test_a_blocking_program_registers_and_watches(cluster):
    threads = threading.active_count()
    with sync.connect(cluster.endpoints) as etcd, sync.watch(etcd, "prod") as fleet:
        with sync.register(etcd, ENDPOINT, CARD, url=URL) as me:
            assert me.set_taints({"zone=a"}) and me.add_adapter("sql")
            for snapshot in fleet:
                if any(w.taints == {"zone=a"} and w.adapters == {"sql"} for w in snapshot.workers.values()):
                    break
            etcd.run(cordon, etcd.source, me.name, force=True)
            fleet.wait_for(lambda s: me.name in s.excluded, timeout=30)
            me.wait_for(lambda same: same is me and same.mark and same.mark.cordoned, timeout=30)
            with pytest.raises(TimeoutError):
                me.wait_for(lambda _: me.status == "retrying", timeout=0.01)
            with pytest.raises(TimeoutError):
                fleet.wait_for(lambda s: s.workers, timeout=0.01)
    assert fleet.current.status == "closed" and cluster.leases() == []
    assert threading.active_count() <= threads + 1  # gRPC's poller may outlive its last channel.


def test_a_reader_in_another_thread_learns_that_the_watch_closed(cluster):
    seen, started = [], threading.Event()

    def read():
        for snapshot in fleet:
            seen.append(snapshot.status)
            started.set()

    with sync.connect(cluster.endpoints) as etcd, sync.watch(etcd) as fleet:
        (reader := threading.Thread(target=read)).start()
        started.wait()
    reader.join()
    assert seen == ["live", "closed"]


def test_errors_arrive_bare_and_leave_nothing(cluster):
    with pytest.raises(KeyError), sync.connect(cluster.endpoints) as etcd:
        with pytest.raises(InvalidInput), sync.watch(etcd, "a/b"):
            pass
        with sync.register(etcd, ENDPOINT, CARD, url=URL):
            raise KeyError
    assert cluster.keys() == []


def test_a_superseded_registration_says_so(cluster):
    with sync.connect(cluster.endpoints) as etcd, pytest.raises(Superseded):
        with (
            sync.register(etcd, ENDPOINT, CARD, url=URL) as older,
            sync.register(etcd, ENDPOINT, CARD, url=URL),
        ):
            etcd.run(older.source.wait_for, lambda me: me.status == "closed")
            with pytest.raises(Superseded):
                older.set_taints({"late"})


def test_a_misspelt_keyword_is_a_type_error(cluster):
    with sync.connect(cluster.endpoints) as etcd:
        with pytest.raises(TypeError, match="taint"):
            sync.register(etcd, ENDPOINT, CARD, url=URL, taint={"a"})
        with sync.register(etcd, ENDPOINT, CARD, url=URL) as me:
            with pytest.raises(TypeError, match="status"):
                me.update(taints={"a"}, status="draining")
            with pytest.raises(TypeError, match="dryrun"):
                etcd.run(cordon, etcd.source, me.name, force=True, dryrun=True)
            assert cluster.revision() == 2
