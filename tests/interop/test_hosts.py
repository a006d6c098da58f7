"""A sidecar on another host than etcd. Both hosts are network namespaces of this test's own."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.rig import programs
from tests.rig.processes import Process, finish

pytestmark = [
    pytest.mark.interop,
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="network namespaces need root and iproute2"),
]


@pytest.fixture
def hosts():
    names = [f"rollbook-{os.getpid()}-{number}" for number in (1, 2)]
    with ExitStack() as stack:
        for name in names:
            subprocess.run(["ip", "netns", "add", name], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", name])
        subprocess.run(f"ip -n {names[0]} link add eth0 type veth peer name eth0 netns {names[1]}".split(), check=True)
        for number, name in enumerate(names, 1):
            for line in (f"addr add 10.99.0.{number}/24 dev eth0", "link set eth0 up", "link set lo up"):
                subprocess.run(["ip", "-n", name, *line.split()], check=True)
        yield [("ip", "netns", "exec", name) for name in names]


async def test_the_sidecar_advertises_an_address_that_others_can_use_or_refuses(hosts, tmp_path):
    on_etcd_host, on_worker_host = hosts
    url = "http://10.99.0.1:2379"
    register = programs.BIN / "rollbook", "register", "--etcd", url, "--model", "m", "--probe", "tcp"

    def engine(host):
        return "--", sys.executable, "-m", "http.server", "-d", tmp_path, "-b", host, "8000"

    flags = f"--listen-client-urls={url}", f"--advertise-client-urls={url}"
    with Process(*on_etcd_host, programs.etcd("3.4"), *flags, cwd=tmp_path):
        for given in ("0.0.0.0", "localhost"):
            with Process(*on_worker_host, *register, "--url", f"http://{given}:8000", *engine("0.0.0.0")) as sidecar:
                assert (await sidecar.says("registered")).endswith("at http://10.99.0.2:8000")
                await sidecar.says("is ready")
        for arguments in (
            ["--url", "http://127.0.0.1:8001", *engine("127.0.0.1")[:-1], "8001"],
            ["--url", "https://127.0.0.1:8000"],
            ["--url", "http://10.99.0.2:8000", "--advertise", "http://localhost:8000"],
        ):
            assert (
                "other hosts can't call"
                in (await finish(Process(*on_worker_host, *register, *arguments), status=2)).err
            )
