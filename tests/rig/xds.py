"""A real Envoy on the bootstrap that rollbook prints, and a stand-in that answers only when a test lets it."""

from asyncio import InvalidStateError
from contextlib import asynccontextmanager, suppress

import aiohttp
import anyio
import grpc
from aiohttp import web

from rollbook.discovery._support.http import serving_http
from rollbook.watchers.outputs.xds import xds_pb2 as pb
from rollbook.watchers.outputs.xds.resources import CLUSTERS, ENDPOINTS, ROUTES, SERVICE

from .ports import free_port
from .processes import Process, run
from .programs import envoy
from .waiting import PATIENCE, eventually


class Envoy:
    def __init__(self, process, address, admin, bootstrap, session):
        self.process, self.address, self.admin, self.bootstrap, self.session = (
            process,
            address,
            admin,
            bootstrap,
            session,
        )

    async def models(self):
        """None while it doesn't listen."""
        with suppress(aiohttp.ClientConnectionError):
            async with self.session.get("/v1/models") as response:
                return [each["id"] for each in (await response.json())["data"]]
        assert self.process.popen.poll() is None, self.process.err
        return None

    async def lists(self, *expected):
        async def matches():
            return await self.models() == sorted(expected)

        await eventually(matches)

    async def ask(self, model, **options):
        """The name of the `echo` that answered, or else the status and the error's code."""
        async with self.session.post("/v1/completions", **{"json": {"model": model}} | options) as response:
            answer = await response.json()
            return answer["engine"] if response.ok else (response.status, answer["error"]["code"])


@asynccontextmanager
async def running_envoy(relay, folder, *arguments, env=None, unknown_fields="reject"):
    address, admin = (f"127.0.0.1:{free_port()}" for _ in range(2))
    printed = await run(
        "bootstrap", "envoy", "--relay", relay, "--listen", address, "--admin", admin, *arguments, env=env
    )
    (path := folder / f"envoy-{free_port()}.yaml").write_text(printed.out)
    flags = "--disable-hot-restart", "--concurrency", 2, f"--{unknown_fields}-unknown-dynamic-fields", "-l", "warn"
    with Process(envoy(), "-c", path, *flags, env=env) as process:
        async with aiohttp.ClientSession(f"http://{address}") as session:
            yield Envoy(process, address, admin, printed.out, session)


@asynccontextmanager
async def echo(name, tls=None):
    """An engine that says what reached it, after `sleep` seconds if the query has them. Gives its address."""

    async def answer(request):
        size = len(await request.read())
        await anyio.sleep(float(request.query.get("sleep", 0)))
        return web.json_response({"engine": name, "path": request.raw_path, "size": size, **request.headers})

    app = web.Application(client_max_size=1 << 30)
    app.router.add_route("*", "/{path:.*}", answer)
    async with serving_http(app, "127.0.0.1:0", tls) as address:
        yield address


def shares_in(response):
    """Of each key in a response or a part of one, each address's share."""
    found = {}
    for packed in response.resources:
        assignment = pb.ClusterLoadAssignment.FromString(packed.value)
        localities = list(map(pb.LocalityLbEndpoints.FromString, assignment.endpoints))
        total = sum(each.load_balancing_weight.value for each in localities)
        found[assignment.cluster_name] = {
            entry.endpoint.address.socket_address.address: each.load_balancing_weight.value
            / total
            / len(each.lb_endpoints)
            for each in localities
            for entry in each.lb_endpoints
        }
    return found


class StandIn:
    """It asks as Envoy does. `versions` are those of an earlier stream."""

    def __init__(self, channel, versions=(), token=None, **metadata):
        self.versions, self.keys, self.endpoints = dict(versions), [], {}
        self._node = pb.Node(id="stand-in", user_agent_name="envoy", user_agent_build_version={"version": _VERSION})
        self._node.metadata.update(metadata)
        method = channel.stream_stream(
            f"/{SERVICE}/StreamAggregatedResources",
            pb.DiscoveryRequest.SerializeToString,
            pb.DiscoveryResponse.FromString,
        )
        self.call = method(metadata=[("authorization", f"Bearer {token}")] if token else [])

    async def start(self):
        """Until it has ACKed the whole fleet."""
        await self.ask(CLUSTERS, node=self._node)
        await self.ack(await self.read(CLUSTERS))
        if self.keys:
            await self.ack(await self.read(ENDPOINTS))
        await self.ask(ROUTES)
        await self.ack(await self.read(ROUTES))
        return self

    async def ask(self, type_url, **fields):
        names = {ENDPOINTS: self.keys, ROUTES: ["rollbook"]}.get(type_url)
        request = pb.DiscoveryRequest(
            type_url=type_url, version_info=self.versions.get(type_url), resource_names=names, **fields
        )
        with suppress(grpc.RpcError, InvalidStateError):  # The next read says why.
            await self.call.write(request)

    async def read(self, type_url):
        with anyio.fail_after(PATIENCE):
            response = await self.call.read()
        assert response.type_url == type_url
        return response

    async def ack(self, response):
        self.versions[response.type_url] = response.version_info
        if response.type_url == CLUSTERS:
            clusters = (pb.Cluster.FromString(each.value) for each in response.resources)
            self.keys = sorted({each.eds_cluster_config.service_name for each in clusters})
            await self.ask(ENDPOINTS)
        elif response.type_url == ENDPOINTS:
            self.endpoints |= shares_in(response)
        await self.ask(response.type_url, response_nonce=response.nonce)


_VERSION = {"major_number": 1, "minor_number": 40}
