"""Real nginx, HAProxy, sglang-router and vllm-router. The last two dial out, so run them with only loopback."""

import shutil

import aiohttp

from rollbook.discovery._support.secrets import bearer

from .ports import free_port
from .processes import Process
from .programs import CACHE, _unpacked_from_debian, alone, python_with
from .waiting import eventually, status_of

ROUTER_VERSIONS = {"sglang": "0.3.2", "vllm": "0.1.17"}
_PROXY_PACKAGES = "nginx", "haproxy", "liblua5.3-0", "libopentracing-c-wrapper0", "libopentracing1"


def proxies():
    """The folder of Debian 12's nginx and HAProxy."""
    home = CACHE / "proxies"
    with alone(home.name):
        if not (home / "ready").exists():
            shutil.rmtree(home, ignore_errors=True)
            with _unpacked_from_debian("bookworm", *_PROXY_PACKAGES) as files:
                shutil.move(files, home)
            (home / "ready").touch()
    return home


def fetch_all():
    proxies()
    for kind in ROUTER_VERSIONS:
        router_python(kind)


def router_python(kind):
    return python_with(f"{kind}-router-{ROUTER_VERSIONS[kind]}", f"{kind}-router=={ROUTER_VERSIONS[kind]}")


class Proxy:
    """`watch` has the arguments of the `rollbook watch` that feeds it, as the manual gives them."""

    def __init__(self, kind, folder, reload=None):
        self.address, self.folder = f"127.0.0.1:{free_port()}", folder / kind
        self.folder.mkdir()
        self.file, main, pid = (self.folder / name for name in ("rollbook.conf", "main.conf", "pid"))
        program = proxies() / "usr/sbin" / kind
        self.env = {"LD_LIBRARY_PATH": str(next(proxies().glob("usr/lib/*-linux-*")))}
        if kind == "nginx":
            kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
            paths = "".join(f"{each}_temp_path {self.folder / each};" for each in kinds)
            http = f"access_log off; {paths} include {self.file};"
            main.write_text(f"user root; worker_processes 2; pid {pid}; events {{}} http {{ {http} }}")
            self.command = [program, "-e", "stderr", "-c", main, "-g", "daemon off;"]
            self.reload = f"{program} -e stderr -c {main} -s reload"
        else:
            main.write_text("global\n    maxconn 200\n")
            self.command = [program, "-W", "-p", pid, "-f", main, "-f", self.file]
            self.reload = f"kill -USR2 $(cat {pid})"
        self.watch = [
            "--output",
            self.file,
            "--feed",
            kind,
            "--listen",
            self.address,
            "--reload",
            reload or self.reload,
        ]

    async def started(self, stack, env=None):
        await eventually(self.file.exists)
        self.process = stack.enter_context(Process(*self.command, env=self.env | (env or {})))
        await eventually(lambda: status_of(f"http://{self.address}/"))
        return self


class Router:
    def __init__(self, kind, *flags, key=None):
        port, flags = free_port(), (*flags, "--api-key", key) if key else flags
        self.headers = bearer(key)
        self.address, self.url = f"127.0.0.1:{port}", f"http://127.0.0.1:{port}"
        listeners = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
        self.command = [router_python(kind), "-m", f"{kind}_router.launch_router", *listeners.split(), *flags]

    async def started(self, stack):
        self.process = stack.enter_context(Process(*self.command))
        await eventually(lambda: status_of(f"{self.url}/workers"), 60)
        return self

    async def workers(self):
        async with aiohttp.request("GET", f"{self.url}/workers", headers=self.headers) as response:
            return {each["url"]: each for each in (await response.json())["workers"]}

    async def lists(self, *urls):
        """Its workers, once they are exactly these and healthy."""

        async def has_them():
            workers = await self.workers()
            return {url for url, each in workers.items() if each["is_healthy"]} == set(urls) == set(workers)

        await eventually(has_them)
        return await self.workers()
