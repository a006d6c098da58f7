"""Secured clusters, with exactly the roles that the docs give."""

from pathlib import Path

import anyio
import pytest

from rollbook.discovery import AccessDenied, Credentials, connect, register
from rollbook.discovery._support.timing import Timing
from rollbook.watchers import cordon, drain, taint, uncordon, watch
from tests.rig.certificates import Authority
from tests.rig.cluster import Cluster
from tests.rig.processes import run
from tests.rig.records import CARD, registered
from tests.rig.roles import PASSWORD, as_user, jwt_flag, require_passwords, with_passwords
from tests.rig.timing import QUICK
from tests.rig.waiting import eventually, live_with, until
from tests.rig.wire import Wire


def logins(cluster):
    return cluster.members[0].metric('grpc_server_started_total{grpc_method="Authenticate".*}')


async def test_a_cache_does_not_cover_up_a_wrong_password(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLBOOK_CACHE_DIR", str(tmp_path))
    with with_passwords("3.4") as cluster:
        async with as_user(cluster, "frontend") as frontend, watch(frontend):
            pass
        assert PASSWORD.encode() not in next(tmp_path.glob("*.view")).read_bytes()
        wrong = Credentials(username="frontend", password="wrong")
        with pytest.raises(AccessDenied):
            async with connect(cluster.endpoints, credentials=wrong, timing=Timing(cache_wait=30)):
                pass


async def test_the_documented_roles_are_enough_and_no_more(version):
    with with_passwords(version) as cluster:
        async with as_user(cluster, "worker") as worker, as_user(cluster, "frontend") as frontend:
            async with as_user(cluster, "operator") as operator, watch(frontend, "prod") as fleet:
                async with registered(worker, adapters={"sql"}) as me:
                    await me.set_taints({"own"})
                    await taint(operator, me.name, add={"theirs"})
                    await drain(operator, me.name, force=True)
                    await me.wait_for(lambda me: me.mark and me.mark.cordoned)
                    await uncordon(operator, me.name)
                    await until(fleet, lambda s: s.workers and s.workers[me.name].taints == {"own", "theirs"})
                    assert logins(cluster) == 3
                    with pytest.raises(AccessDenied):
                        await cordon(frontend, me.name, force=True)
                    for refused in (
                        registered(frontend, 2),
                        watch(worker),
                        register(worker, "a.b.c", CARD, url="http://a"),
                    ):
                        with pytest.raises(AccessDenied, match="roles"):
                            async with refused:
                                pass
                await live_with(fleet, 0)
        env = {"ETCD_AUTH_USERNAME": "operator", "ETCD_AUTH_PASSWORD": PASSWORD}
        checks = {
            each["check"] for each in (await run("doctor", "--json", etcd=cluster.endpoints, env=env)).json["findings"]
        }
        assert {"credentials", "compaction", "quorum"} <= checks


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["simple", "jwt"])
async def test_tokens_are_renewed_when_they_expire_and_when_etcd_restarts(version, tmp_path, kind):
    with with_passwords(version, jwt_flag(tmp_path, "2s") if kind == "jwt" else "--auth-token-ttl=2") as cluster:
        async with as_user(cluster, "worker") as worker, as_user(cluster, "frontend") as frontend:
            async with watch(frontend) as fleet, registered(worker, 1) as me:
                before = logins(cluster)
                await anyio.sleep(4)  # The tokens' lifetime is under test.
                # Its watches go on a stream that was opened with the expired token.
                async with registered(worker, 2) as second:
                    assert logins(cluster) > before
                    cluster.ctl(f"--user=root:{PASSWORD}", "del", f"v1/instances/prod/llama/generate/{second.id}")
                    await eventually(
                        lambda: second.id in cluster.ctl(f"--user=root:{PASSWORD}", "get", "--prefix", "v1/inst")
                    )
                cluster.kill()
                cluster.start()
                await me.set_taints({"after"})
                await until(fleet, lambda s: s.status == "live" and s.workers[me.name].taints == {"after"})


@pytest.mark.slow
async def test_a_wrong_or_missing_password_is_one_clear_error_after_one_attempt(version, tmp_path):
    with with_passwords(version) as cluster:
        env = {"ETCD_AUTH_USERNAME": "frontend", "ETCD_AUTH_PASSWORD": "hunter2"}
        refused = await run("ls", etcd=cluster.endpoints, env=env, status=3)
        assert refused.err == f"rollbook: etcd at {cluster.endpoints} refused the user name or password\n"
        assert logins(cluster) == 1
        assert "ETCD_AUTH_USERNAME" in (await run("ls", etcd=cluster.endpoints, status=3)).err
        assert "password" in (await run("doctor", etcd=cluster.endpoints, env=env, status=1)).out
        (tmp_path / "password").write_bytes(f"{PASSWORD}\r\n".encode("utf-8-sig"))
        await run("ls", etcd=cluster.endpoints, env=env | {"ETCD_AUTH_PASSWORD_FILE": str(tmp_path / "password")})


async def test_a_password_is_harmless_where_none_is_needed(cluster):
    async with as_user(cluster, "anyone") as etcd, registered(etcd):
        assert len(cluster.keys()) == 3 and PASSWORD not in repr(etcd.settings)


@pytest.mark.slow
@pytest.mark.parametrize("mutual", [False, True])
async def test_tls(version, tmp_path, mutual):
    authority, stranger = Authority(tmp_path), Authority(tmp_path, "stranger")
    cert, key = authority.issue("etcd")
    flags = [f"--cert-file={cert}", f"--key-file={key}"]
    flags += ["--client-cert-auth", f"--trusted-ca-file={authority.cert}"] if mutual else []

    def files(ca, client=None):
        names = "ETCD_AUTH_CA_FILE", "ETCD_AUTH_CLIENT_CERT_FILE", "ETCD_AUTH_CLIENT_KEY_FILE"
        return {name: str(path) for name, path in zip(names, (ca, *(client or ())), strict=False)}

    with Cluster(version, flags=flags, scheme="https") as cluster:
        client = authority.issue("client") if mutual else None
        await run("ls", etcd=cluster.endpoints, env=files(authority.cert, client))
        as_text = {
            name.removesuffix("_FILE"): Path(path).read_text() for name, path in files(authority.cert, client).items()
        }
        await run("ls", etcd=f"https://{cluster.endpoints}", env=as_text)
        assert (
            "doesn't vouch" in (await run("ls", etcd=cluster.endpoints, env=files(stranger.cert, client), status=3)).err
        )
        assert "TLS" in (await run("ls", etcd=cluster.endpoints, status=3)).err
        if mutual:
            for client in (None, stranger.issue("intruder")):
                refused = await run("ls", etcd=cluster.endpoints, env=files(authority.cert, client), status=3)
                assert "client certificate" in refused.err and refused.err.count("\n") == 1
        assert (
            "PEM text"
            in (await run("ls", env={"ETCD_AUTH_CA": str(authority.cert)}, etcd=cluster.endpoints, status=2)).err
        )


@pytest.mark.slow
async def test_a_token_from_before_a_wipe_is_given_up():
    with with_passwords("3.4") as cluster:
        for number in range(60):  # So that the token names an index that the new etcd is far from.
            cluster.ctl(f"--user=root:{PASSWORD}", "put", "elsewhere", str(number))
        with Wire(cluster.endpoints) as wire:
            async with as_user(cluster, "operator", wire.address, timing=QUICK) as etcd:
                wire.cut()
                cluster.wipe()
                cluster.start()
                require_passwords(cluster)
                wire.mend()
                assert await etcd.attempt(lambda link: link.revision(b"v1/marks/"), timeout=30) == 1
