"""`serve` under the usual limit of 1,024 open files."""

import asyncio
import socket
import ssl
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import aiohttp
import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rollbook.discovery._support.addresses import socket_address
from rollbook.discovery._support.open_files import raise_file_limit
from rollbook.watchers.wire import SERVICE
from rollbook.watchers.wire import discovery_pb2 as pb
from tests.rig.certificates import Authority
from tests.rig.processes import Process, run
from tests.rig.programs import BIN
from tests.rig.records import worker, write
from tests.rig.waiting import eventually

pytestmark = pytest.mark.slow

CLIENTS = 1100


@asynccontextmanager
async def serving_under(limit, cluster, *flags, env=None):
    """`limit` is for `ulimit`, and `env` for a client."""
    line = f'ulimit {limit} && exec "$0" serve --grpc 127.0.0.1:0 --http 127.0.0.1:0 "$@"'
    with Process("bash", "-c", line, BIN / "rollbook", *flags, env={"ETCD_ENDPOINTS": cluster.endpoints}) as server:
        address, site = (await server.says("gRPC on")).partition(",")[0], await server.says("HTTP on")
        await run("wait", "--min", "0", "--relay", address, env=env)
        yield server, address, site


@pytest.mark.parametrize("limit", ["-Sn", "-n"], ids=["soft", "hard"])
async def test_more_subscribers_than_the_limit(cluster, etcd, limit):
    raise_file_limit()
    async with serving_under(f"{limit} 1024", cluster) as (server, address, site):
        async with AsyncExitStack() as stack:

            async def channel():
                options = [("grpc.use_local_subchannel_pool", 1)]
                return await stack.enter_async_context(grpc.aio.insecure_channel(address, options))

            streams, refusals = [], Counter()
            for _ in range(CLIENTS):
                stream = (await channel()).unary_stream(f"/{SERVICE}/Watch", None, pb.Update.FromString)(b"")
                try:
                    await stream.read()
                    streams.append(stream)
                    stack.callback(stream.cancel)
                except grpc.aio.AioRpcError as error:
                    refusals["open files" in error.details()] += 1
            session = await stack.enter_async_context(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))

            async def poll():
                with suppress(aiohttp.ClientConnectionError):  # Past the spare connections, it can only hang up.
                    async with session.get(f"{site}page/view") as answer:
                        return answer.status

            pages = set(await asyncio.gather(*(poll() for _ in range(200))))
            if limit == "-Sn":
                assert len(streams) == CLIENTS and pages == {200}
            else:
                assert len(streams) > 750 and refusals[True] and {200} <= pages <= {200, 503, None}

            cluster.kill()  # It needs a new socket to come back.
            cluster.start()
            await write(etcd, worker(1))
            for stream in streams:
                while not (update := await stream.read()).workers:
                    pass
                assert update.status == pb.LIVE
            assert await (await session.get(f"{site}readyz")).text() == "live\n"

            async def answers_a_grpc_probe():
                try:
                    return await health_pb2_grpc.HealthStub(await channel()).Check(health_pb2.HealthCheckRequest())
                except grpc.aio.AioRpcError:
                    return None

            await eventually(answers_a_grpc_probe)
        assert "Traceback" not in server.err and "Too many open files" not in server.err


@pytest.mark.parametrize(
    ("is_secure", "start"), [(False, b""), (False, b"GET /rea"), (True, b""), (True, b"\x16\x03\x01")]
)
async def test_silent_connections_keep_out_neither_probes_nor_grpc(cluster, tmp_path, is_secure, start):
    authority = Authority(tmp_path)
    cert, key = authority.issue("server")
    tls, env = ("--tls-cert", cert, "--tls-key", key), {"ROLLBOOK_TLS_CA_FILE": str(authority.cert)}
    if not is_secure:
        tls, env = (), {}
    async with serving_under("-n 300", cluster, *tls, env=env) as (server, address, site):
        async with AsyncExitStack() as stack:
            for _ in range(400):
                stack.enter_context(socket.create_connection(socket_address(site), 5)).send(start)
                await asyncio.sleep(0.002)
            session = await stack.enter_async_context(aiohttp.ClientSession())
            answer = await session.get(f"{site}readyz", ssl=ssl.create_default_context(cafile=authority.cert))
            assert await answer.text() == "live\n"
            await run("ls", "--relay", address, env=env)
        assert not server.err
