import pytest

from tests.rig.cluster import Cluster


@pytest.fixture
def cluster(version):
    """Each fault is met on etcd 3.4 and, among the interop tests, on 3.5."""
    with Cluster(version) as running:
        yield running
