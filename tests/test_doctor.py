import pytest

from rollbook.discovery import connect
from rollbook.discovery.errors import NoSpace
from rollbook.discovery.etcd import Settings, ops
from rollbook.watchers.control.doctor import check_version, diagnose
from tests.rig.cluster import Cluster
from tests.rig.processes import run
from tests.rig.records import card, lifecycle, mark, registered, worker, write
from tests.rig.waiting import eventually


async def troubles(endpoints):
    findings = await diagnose(Settings.resolve(endpoints))
    assert all(each.advice for each in findings if each.level != "ok")
    return {(each.level, each.check) for each in findings if each.level != "ok" and each.check != "version"}


@pytest.mark.slow
async def test_a_cluster_that_loses_members(version):
    with Cluster(version, size=3) as cluster:
        async with connect(cluster.endpoints) as etcd, registered(etcd):
            assert await troubles(cluster.endpoints) == set()
        next(each for each in cluster.members if each is not cluster.leader()).kill()
        assert await troubles(cluster.endpoints) == {("error", "endpoint"), ("warning", "quorum")}
        next(each for each in cluster.members if each.process.poll() is None).kill()

        async def has_no_quorum():
            return ("error", "quorum") in await troubles(cluster.endpoints)

        await eventually(has_no_quorum)


async def test_bad_records(cluster, etcd):
    await write(
        etcd, worker(1, data_parallel_size=0) | card(2) | mark(3, cordoned=True) | worker(4) | mark(4, taints=["t"])
    )
    assert await troubles(cluster.endpoints) == {
        ("error", "invalid"),
        ("warning", "leaseless"),
        ("warning", "orphaned"),
        ("warning", "taints"),
        ("warning", "quorum"),
    }
    assert "rollbook marks clear prod.llama.generate/3" in (await run("doctor", etcd=cluster.endpoints, status=1)).out


async def test_a_mark_that_only_its_worker_keeps(cluster, etcd):
    kept = {"id": "1", "mark": {"format": 1, "cordoned": True}}
    await write(etcd, lifecycle(1, state="gone", kept_mark=kept))
    assert await troubles(cluster.endpoints) == {("warning", "orphaned"), ("warning", "quorum")}
    link = await etcd.link()
    ((key, value),) = lifecycle(2, state="starting", incarnation="a", kept_mark=kept).items()
    await link.txn([ops.put(key, value, (await link.grant(60)).id)])
    assert ("warning", "marks") in await troubles(cluster.endpoints)


async def test_a_record_that_may_be_from_a_newer_writer_is_never_to_be_deleted(cluster, etcd):
    await write(etcd, worker(1, max_num_seqs="a later type") | mark(1, format=2))
    findings = await diagnose(Settings.resolve(cluster.endpoints))
    assert [each.advice.count("upgrade") for each in findings if each.check == "invalid"] == [1, 1]
    assert not any("etcdctl del" in each.advice for each in findings)


@pytest.mark.slow
async def test_alarms_compaction_and_mixed_clusters(version, cluster):
    with Cluster(version, flags=["--quota-backend-bytes=1000000"]) as full:
        async with connect(full.endpoints) as etcd:
            with pytest.raises(NoSpace):
                while True:
                    await (await etcd.link()).txn([ops.put(b"filler", b"x" * 100_000)])
        assert ("error", "alarms") in await troubles(full.endpoints)
        assert "never been compacted" in (await run("doctor", etcd=full.endpoints, status=1)).out
        full.compact()
        assert "has been compacted" in (await run("doctor", etcd=full.endpoints, status=1)).out
        assert "different clusters" in (await run("doctor", etcd=f"{full.endpoints},{cluster.endpoints}", status=1)).out


@pytest.mark.parametrize(
    "number, level, text",
    [
        ("3.3.25", "error", "3.5.28"),
        ("3.4.16", "warning", "3.4.42"),
        ("3.4.38", "warning", "stale reads"),
        ("3.4.42", "ok", ""),
        ("3.5.16", "warning", "3.5.28"),
        ("3.5.23", "warning", "stale reads"),
        ("3.5.28", "ok", ""),
        ("3.6.0", "warning", "revoked lease"),
        ("3.6.4", "warning", "revoked lease"),
        ("3.6.8", "warning", "3.6.9"),
        ("3.6.9", "ok", ""),
        ("3.7.0", "ok", ""),
    ],
)
def test_versions(number, level, text):
    finding = check_version(number)
    assert finding.level == level and text in finding.message + finding.advice
