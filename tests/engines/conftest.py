import socket
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    """The engines are other people's programs, which may dial out."""
    routes = [line.split()[0] for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    assert not routes and "lo" in dict(socket.if_nameindex()).values(), "run these tests with `make engines`"
