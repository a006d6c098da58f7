"""One name for several members, as a Kubernetes headless service gives."""

from contextlib import ExitStack

import pytest

from rollbook.discovery import AccessDenied, Credentials, Unreachable, connect
from rollbook.discovery.etcd import Settings
from rollbook.watchers import connect_relay, watch
from rollbook.watchers.control.doctor import diagnose
from tests.rig.certificates import Authority
from tests.rig.cluster import Cluster
from tests.rig.names import resolve_to
from tests.rig.ports import free_port
from tests.rig.records import registered, worker, write
from tests.rig.serving import served
from tests.rig.timing import QUICK
from tests.rig.waiting import eventually, live_with
from tests.rig.wire import Wire

HOST = "etcd.test"


def on_one_port(cluster, port, first=1):
    for number, member in enumerate(cluster.members, first):
        member.address = f"127.0.0.{number}:{port}"
    return cluster


async def findings(endpoints):
    return [(each.level, each.message) for each in await diagnose(Settings.resolve(endpoints, timing=QUICK))]


@pytest.mark.parametrize("unfit", ["is a learner", "has no leader"])
async def test_an_unfit_first_address_is_passed_over_and_doctor_names_it(version, monkeypatch, unfit):
    port = free_port()
    resolve_to(monkeypatch, HOST, ["127.0.0.1", "127.0.0.2"])
    with on_one_port(Cluster(version), port, 2) as cluster, ExitStack() as stack:
        if unfit == "is a learner":
            odd = cluster.add_learner(f"127.0.0.1:{port}")
        else:
            broken = Cluster(version, size=2, flags=["--heartbeat-interval=20", "--election-timeout=200"])
            odd, its_peer = broken.members
            odd.address = f"127.0.0.1:{port}"
            stack.enter_context(broken)
            its_peer.kill()

        async def named():
            return any(f"({odd.address}) {unfit}" in message for _, message in await findings(f"{HOST}:{port}"))

        await eventually(named)
        assert ("ok", "the records can be read") in await findings(f"{HOST}:{port}")
        for _ in range(5):
            async with connect(f"{HOST}:{port}", timeout=5, timing=QUICK) as etcd, registered(etcd):
                assert (await etcd.link()).server.address == f"127.0.0.2:{port}"


async def test_the_name_is_resolved_again_for_each_link(version, monkeypatch):
    port, addresses = free_port(), ["127.0.0.1"]
    resolve_to(monkeypatch, HOST, addresses)
    with on_one_port(Cluster(version), port) as cluster:
        async with connect(f"{HOST}:{port}", timing=QUICK) as etcd, registered(etcd) as me, watch(etcd) as fleet:
            addresses.clear()
            cluster.kill()
            await eventually(lambda: "doesn't resolve" in str(etcd.error))
            on_one_port(cluster, port, 2).start()
            addresses.append("127.0.0.2")
            await eventually(lambda: me.set_taints({"moved"}))
            await live_with(fleet, 1)


async def test_tls_checks_the_name_and_not_the_address(version, monkeypatch, tmp_path):
    authority, port = Authority(tmp_path), free_port()
    cert, key = authority.issue("etcd", HOST)
    trusting = Credentials(ca=authority.cert.read_bytes())
    for host in (HOST, "other.test"):
        resolve_to(monkeypatch, host, ["127.0.0.1", "127.0.0.2", "127.0.0.3"])
    secured = Cluster(version, flags=[f"--cert-file={cert}", f"--key-file={key}"], scheme="https")
    with on_one_port(secured, port, 2):  # The certificate doesn't name this address.
        async with connect(f"{HOST}:{port}", credentials=trusting, timeout=10):
            pass
        with pytest.raises(AccessDenied, match="lacks this host name"):
            async with connect(f"other.test:{port}", credentials=trusting):
                pass


async def test_doctor_forgives_a_family_of_addresses_that_etcd_does_not_listen_on(cluster, monkeypatch):
    name = cluster.endpoints.replace("127.0.0.1", HOST)
    resolve_to(monkeypatch, HOST, addresses := ["::1", "127.0.0.1"])
    assert "error" not in dict(await findings(name))
    addresses.append("127.0.0.2")
    assert "127.0.0.2" in dict(await findings(name))["error"]
    addresses.clear()
    assert "doesn't resolve" in dict(await findings(name))["error"]
    with pytest.raises(Unreachable, match="doesn't resolve"):
        async with connect(name, timeout=0.2):
            pass


async def test_a_relays_name_with_several_addresses_stands_for_several_relays(cluster, etcd, monkeypatch):
    port = free_port()
    resolve_to(monkeypatch, "relay.test", ["127.0.0.1", "127.0.0.2"])
    with Wire(cluster.endpoints) as upstream:
        async with (
            served(upstream.address, f"127.0.0.1:{port}", QUICK) as stale,
            served(cluster.endpoints, f"127.0.0.2:{port}", QUICK),
        ):
            async with connect_relay(stale.grpc) as relay, watch(relay):
                upstream.cut()
            await write(etcd, worker(1))
            for _ in range(5):
                async with connect_relay(f"relay.test:{port}", timing=QUICK) as relay, watch(relay) as fleet:
                    assert (fleet.current.status, len(fleet.current.workers)) == ("live", 1)
