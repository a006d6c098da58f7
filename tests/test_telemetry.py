"""Spans, metrics and logs, received over real OTLP."""

import signal
import sys
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2_grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc

from rollbook.discovery._support.http import serving_http
from rollbook.discovery._support.rpc import grpc_server, serving_grpc
from tests.rig.processes import Process, finish, rollbook, run
from tests.rig.records import instance, write
from tests.rig.waiting import eventually
from tests.rig.wire import Wire


class Collector:
    def __init__(self):
        self.names, self.points, self.events = set(), {}, {}

    async def Export(self, request, _=None):
        if isinstance(request, traces.ExportTraceServiceRequest):
            for span in (span for each in request.resource_spans for scope in each.scope_spans for span in scope.spans):
                self.names |= {span.name, *(event.name for event in span.events)}
            return traces.ExportTraceServiceResponse()
        if isinstance(request, logs.ExportLogsServiceRequest):
            for log in (
                log for each in request.resource_logs for scope in each.scope_logs for log in scope.log_records
            ):
                self.events[log.event_name] = {each.key: each.value.string_value for each in log.attributes}
            return logs.ExportLogsServiceResponse()
        for metric in (m for each in request.resource_metrics for scope in each.scope_metrics for m in scope.metrics):
            self.names.add(metric.name)
            for point in (*metric.gauge.data_points, *metric.sum.data_points):
                self.points[metric.name, *sorted(each.value.string_value for each in point.attributes)] = point.as_int
        return metrics.ExportMetricsServiceResponse()

    @asynccontextmanager
    async def listening(self, protocol):
        server = grpc_server()
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, server)
        metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server(self, server)
        logs_service_pb2_grpc.add_LogsServiceServicer_to_server(self, server)

        async def post(request):
            kind = {
                "traces": traces.ExportTraceServiceRequest,
                "metrics": metrics.ExportMetricsServiceRequest,
                "logs": logs.ExportLogsServiceRequest,
            }[request.match_info["signal"]]
            return web.Response(body=(await self.Export(kind.FromString(await request.read()))).SerializeToString())

        app = web.Application()
        app.router.add_post("/v1/{signal}", post)
        async with serving_grpc(server, "127.0.0.1:0") as over_grpc, serving_http(app, "127.0.0.1:0") as over_http:
            yield f"http://{over_grpc if protocol == 'grpc' else over_http}"


@pytest.mark.parametrize("protocol", ["grpc", pytest.param("http/protobuf", marks=pytest.mark.slow)])
@pytest.mark.slow
async def test_spans_metrics_alarms_and_events_are_exported(cluster, etcd, protocol):
    collector = Collector()
    await write(etcd, instance(1))
    async with collector.listening(protocol) as endpoint:
        env = {
            "ETCD_ENDPOINTS": cluster.endpoints,
            "OTEL_EXPORTER_OTLP_ENDPOINT": endpoint,
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_METRIC_EXPORT_INTERVAL": "200",
            "OTEL_BSP_SCHEDULE_DELAY": "100",
            "OTEL_BLRP_SCHEDULE_DELAY": "100",
        }
        flags = ["--url", "http://worker-1:8000", "--model", "m", "--probe", "none", "--ttl", "2"]
        with rollbook("serve", "--grpc", "127.0.0.1:0", env=env), rollbook("register", *flags, env=env) as sidecar:
            await eventually(lambda: collector.points.get(("rollbook.workers", "", "ready")) == 1)
            cluster.ctl("lease", "revoke", *cluster.leases())
            expected = {"register", "list", "lease.renewal_lateness", "watch.staleness", "worker_lost", "role_lost"}
            await eventually(lambda: {f"rollbook.{name}" for name in expected} <= collector.names)
            await eventually(lambda: collector.points.get(("rollbook.lease.losses",)))
            assert collector.points["rollbook.exclusions", ""] == collector.points["rollbook.watch.lists", "start"] == 1
            lost = await eventually(lambda: collector.events.get("rollbook.lost"))
            assert (lost["rollbook.url"], lost["rollbook.model"]) == ("http://worker-1:8000", "m")

            async def an_action_is_traced():  # A short command gives its export only a moment.
                await run("taint", "add", "worker-1:8000", "a", env=env, status=None)
                return "rollbook.taint" in collector.names

            await eventually(an_action_is_traced)
            sidecar.signal(signal.SIGTERM)
            assert await sidecar.exits() == 0


async def test_a_dead_collector_breaks_nothing(cluster):
    with Wire(cluster.endpoints) as silent:
        silent.freeze()
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{silent.address}", "OTEL_EXPORTER_OTLP_TIMEOUT": "600"}
        assert (await run("ls", "--json", etcd=cluster.endpoints, env=env)).json["status"] == "live"


async def test_nothing_heavy_is_imported_unless_it_is_used(cluster):
    imports = (
        await finish(Process(sys.executable, "-Ximporttime", "-m", "rollbook.cli", "ls", "--etcd", cluster.endpoints))
    ).err
    assert "rollbook.watchers.join" in imports
    heavy = "opentelemetry.sdk", "aiohttp", "cryptography", "prometheus_client", "pydantic_core"
    assert not any(name in imports for name in heavy)
