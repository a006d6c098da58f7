"""For programs that listen on every address, whatever they are told."""

import os
import sys

from .processes import Process

_INSIDE = "TEST_HAS_ONLY_LOOPBACK"


def on_loopback_only(*fetchers):
    """Runs the test in a network namespace that has only loopback, after fetching the programs that it needs."""

    async def outside(request):
        for fetch in fetchers:
            fetch()
        enter = "unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"
        pytest = sys.executable, "-m", "pytest", "-qm", "interop", request.node.nodeid
        with Process(*enter, *pytest, env={_INSIDE: "1"}) as inside:
            assert await inside.exits(140) == 0, inside.out

    return lambda test: test if _INSIDE in os.environ else outside
