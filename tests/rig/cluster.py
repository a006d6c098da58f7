"""Real etcd, of one member or several, and the faults that it can have."""

import json
import re
import shutil
import signal
import subprocess
import tempfile
import time
import urllib.request
from contextlib import AsyncExitStack, contextmanager, suppress
from pathlib import Path

from rollbook.discovery import connect
from rollbook.discovery.etcd.local import start_etcd

from . import programs
from .ports import free_port
from .wire import Wire

_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Member:
    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name
        self.address = f"{cluster.host}:{free_port()}"
        self.peer_url = self.listen_url = f"http://127.0.0.1:{free_port()}"
        self.peer_wire = None
        self.metrics_url = f"http://127.0.0.1:{free_port()}"
        self.data = cluster.home / name
        self.process = None

    def start(self):
        url = f"{self.cluster.scheme}://{self.address}"
        flags = [
            f"--name={self.name}",
            f"--data-dir={self.data}",
            f"--listen-client-urls={url}",
            f"--advertise-client-urls={url}",
            f"--listen-peer-urls={self.listen_url}",
            f"--initial-advertise-peer-urls={self.peer_url}",
            f"--listen-metrics-urls={self.metrics_url}",
            "--initial-cluster=" + ",".join(f"{each.name}={each.peer_url}" for each in self.cluster.members),
            *self.cluster.flags,
        ]
        self.process = start_etcd(self.cluster.binary, flags, self.cluster.home / f"{self.name}.log")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def isolate(self):
        """From the other members. Clients still reach it."""
        self.peer_wire.cut()
        own_id = re.search(r'etcd_server_id{server_id="(\w+)"}', self.metrics_text())[1]
        for other in self.cluster.members:
            other.peer_wire.cut_those_that_sent(f"X-Server-From: {own_id}".encode())

    def metrics_text(self):
        return _http.open(f"{self.metrics_url}/metrics", timeout=10).read().decode()

    def metric(self, name):
        """The sum of the series whose name and labels match the pattern."""
        return sum(map(float, re.findall(rf"^{name}(?:{{.*}})? (\S+)$", self.metrics_text(), re.MULTILINE)))

    def wait_ready(self):
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline and self.process.poll() is None:
            with suppress(OSError):
                if self.metric("etcd_server_has_leader"):
                    return
            time.sleep(0.02)
        raise AssertionError((self.cluster.home / f"{self.name}.log").read_text()[-3000:])


class Cluster:
    def __init__(
        self, version="3.4", size=1, flags=(), scheme="http", host="127.0.0.1", quick=True, partitionable=False
    ):
        """`quick` doesn't wait for the disk, and lets a lone member elect itself at once."""
        self.binary, self.scheme, self.host = programs.etcd(version), scheme, host
        self.flags = [
            *flags,
            *(["--unsafe-no-fsync"] if quick else []),
            *(["--heartbeat-interval=10", "--election-timeout=50"] if quick and size == 1 else []),
        ]
        self.home = Path(tempfile.mkdtemp(prefix="rollbook-etcd-"))
        self.members = [Member(self, f"m{index}") for index in range(size)]
        for member in self.members if partitionable else ():
            member.peer_wire = Wire(member.listen_url.removeprefix("http://"))
            member.peer_url = f"http://{member.peer_wire.address}"
        self.endpoints = ",".join(member.address for member in self.members)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.home)
        for member in self.members:
            if member.peer_wire:
                member.peer_wire.__exit__()

    def start(self):
        for member in self.members:
            member.start()
        for member in self.members:
            member.wait_ready()

    def kill(self):
        for member in self.members:
            if member.process:
                member.kill()

    def wipe(self):
        """Stop, and lose all data."""
        self.kill()
        for member in self.members:
            shutil.rmtree(member.data, ignore_errors=True)

    def back_up(self):
        self.ctl("snapshot", "save", self.home / "backup.db")

    def restore(self):
        """Stop, and go back to the backup."""
        self.wipe()
        (member,) = self.members
        self.ctl(
            *(
                "snapshot",
                "restore",
                self.home / "backup.db",
                f"--data-dir={member.data}",
                f"--name={member.name}",
            ),
            *(
                f"--initial-cluster={member.name}={member.peer_url}",
                f"--initial-advertise-peer-urls={member.peer_url}",
            ),
        )

    def add_learner(self, address):
        learner = Member(self, "learner")
        learner.address = address
        self.ctl("member", "add", learner.name, "--learner", f"--peer-urls={learner.peer_url}")
        self.members.append(learner)
        self.flags.append("--initial-cluster-state=existing")
        learner.start()
        learner.wait_ready()
        return learner

    @contextmanager
    def grpc_proxy(self):
        """The address of an `etcd grpc-proxy`, which listens a moment later."""
        address = f"127.0.0.1:{free_port()}"
        flags = [f"--endpoints={self.endpoints}", f"--listen-addr={address}", f"--data-dir={self.home / 'proxy'}"]
        with start_etcd(self.binary, ["grpc-proxy", "start", *flags], self.home / "proxy.log") as process:
            try:
                self.proxy_pid = process.pid
                yield address
            finally:
                process.kill()

    def free_space(self, key):
        """What an operator does when this key has filled etcd."""
        self.ctl("del", key)
        self.compact()
        self.ctl("defrag")
        self.ctl("alarm", "disarm")

    def leader(self):
        return next(member for member in self.members if member.metric("etcd_server_is_leader"))

    def ctl(self, *args):
        """etcd's own client, so that checks don't rest on ours."""
        etcdctl = Path(programs.etcd("3.4")).with_name("etcdctl")
        endpoints = ",".join(f"{self.scheme}://{member.address}" for member in self.members)
        done = subprocess.run([etcdctl, f"--endpoints={endpoints}", *args], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def revision(self):
        return json.loads(self.ctl("get", "x", "-w", "json"))["header"]["revision"]

    def compact(self):
        self.ctl("compact", str(self.revision()), "--physical")

    def keys(self, prefix="v1/"):
        """Those of frontends only if the prefix asks for them."""
        found = self.ctl("get", prefix, "--prefix", "--keys-only").split()
        return [key for key in found if "frontends" in prefix or not key.startswith("v1/frontends/")]

    def leases(self):
        """Without those of frontends."""
        listed, others = self.ctl("lease", "list").splitlines()[1:], self.frontend_leases()
        return [each for each in listed if each not in others]

    def frontend_leases(self):
        records = json.loads(self.ctl("get", "--prefix", "v1/frontends/", "-w", "json")).get("kvs", ())
        return [f"{each['lease']:016x}" for each in records]

    def watchers(self):
        return sum(member.metric("etcd_debugging_mvcc_watcher_total") for member in self.members)


async def connection_to(stack, cluster, member):
    """A connection that knows every member, and happens to be on this one."""
    while True:
        async with AsyncExitStack() as attempt:
            etcd = await attempt.enter_async_context(connect(cluster.endpoints))
            if (await etcd.link()).address == member.address:
                stack.push_async_exit(attempt.pop_all())
                return etcd
