"""Records real engines' replies, which the stand-ins are built from: `python -m tests.engines.record`."""

import json
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress

from tests.rig.processes import Process
from tests.rig.programs import CACHE, ROOT

from .installs import install_all, isolated
from .servers import ADMIN_KEY, adapter_request, server

ROUTES = {
    "vllm-0.36.0": ("/v1/models", "/version", "/metrics"),
    "sglang-1.0.1": ("/v1/models", "/model_info", "/server_info", "/v1/loads?include=core", "/metrics"),
}


def ask(url, body=None):
    data = body and json.dumps(body).encode()
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {ADMIN_KEY}"}
    return urllib.request.urlopen(urllib.request.Request(url, data, headers)).read()


def record(version):
    engine, folder = server(version, True), ROOT / "tests/rig/recorded" / version
    folder.mkdir(parents=True, exist_ok=True)
    with Process(*engine.command, env=engine.env) as process:
        while process.popen.poll() is None:
            with suppress(OSError):
                ask(f"{engine.url}/health")
                break
            time.sleep(1)
        ask(engine.url + engine.load, adapter_request())
        ask(f"{engine.url}/v1/completions", engine.request(2))
        for route in ROUTES[version]:
            text = ask(engine.url + route).decode().replace(str(CACHE), "/models").replace(str(ROOT), "/app")
            name = route.partition("?")[0].strip("/").replace("/", "_")
            if route == "/metrics":
                kept = [line for line in text.splitlines(True) if "_bucket{" not in line and line[0] != "#"]
                (folder / "metrics.txt").write_text("".join(kept))
            else:
                (folder / f"{name}.json").write_text(text + "\n")


if __name__ == "__main__":
    if sys.argv[1:]:
        record(sys.argv[1])
    else:
        install_all()
        for version in ROUTES:
            subprocess.run(isolated(sys.executable, "-m", "tests.engines.record", version), check=True)
