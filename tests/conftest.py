import asyncio
import os
from functools import partialmethod

import pytest
import uvloop
from hypothesis import settings

from rollbook.discovery import connect
from rollbook.discovery.etcd.local import ARCH_VARIABLE
from tests.rig.cluster import Cluster

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("quick")

# The developer's own settings must not reach the tests, or the programs that they start.
KEPT = "ETCD_35_BINARY", ARCH_VARIABLE
for variable in list(os.environ):
    if (
        variable.startswith(("ETCD", "ROLLBOOK_", "OTEL_", "GRPC_VERBOSITY", "PYTHONDONTWRITE", "COLUMNS"))
        and variable not in KEPT
    ):
        del os.environ[variable]


@pytest.fixture(autouse=True)
def forgive_late_grpc_completions(monkeypatch):
    """On a busy machine, gRPC can confirm a call of one test's loop during the next test."""

    def report_others(loop, report, context):
        if "PollerCompletionQueue" not in context["message"] or str(context.get("exception")) != "Event loop is closed":
            report(loop, context)

    for kind in asyncio.BaseEventLoop, uvloop.Loop:
        monkeypatch.setattr(kind, "call_exception_handler", partialmethod(report_others, kind.call_exception_handler))


@pytest.fixture
def anyio_backend(request):
    """Files that run a server use its event loop. So the library meets both loops, as it does in gateways."""
    return "asyncio", {"use_uvloop": hasattr(request.module, "served")}


@pytest.fixture
def cluster():
    with Cluster() as running:
        yield running


@pytest.fixture(params=["3.4", pytest.param("3.5", marks=pytest.mark.interop)])
def version(request):
    return request.param


@pytest.fixture
async def etcd(cluster):
    async with connect(cluster.endpoints) as connection:
        yield connection
