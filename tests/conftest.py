import os

import pytest
from hypothesis import settings

from rollbook.discovery import connect
from tests.rig.cluster import Cluster

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("quick")

# The developer's own settings must not reach the tests, or the programs that they start.
for variable in list(os.environ):
    if variable.startswith(("ETCD", "ROLLBOOK_", "OTEL_")) and variable != "ETCD_35_BINARY":
        del os.environ[variable]


@pytest.fixture
def anyio_backend():
    return "asyncio"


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
