"""Stand-ins for engines, for quick tests and for versions that don't run here.

vLLM and SGLang answer with the replies in `recorded/`, in which only what a test steers is changed. How they behave
between replies follows what `tests/engines` sees on the real ones.
"""

import inspect
import json
import re
import time
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
from aiohttp import web

from rollbook.discovery._support.http import serving_http
from rollbook.discovery._support.latest import Latest

from .ports import free_port

RECORDED = Path(__file__).with_name("recorded")


class StandIn:
    """Any OpenAI-compatible server. A route is a method such as `get_v1_models`, which a test may replace."""

    owner = "someone"

    def __init__(self, key=None, host="127.0.0.1", **settings):
        self.address = f"{host}:{free_port()}"
        self.url = f"http://{self.address}"
        self.key, self.names, self.adapters = key, ["llama"], []
        self.running = self.steps = self.delay = 0
        self.asleep = False
        self.started = time.time()
        self.hung, self.core_hung, self.asked = Latest(False), Latest(False), Counter()
        vars(self).update(settings)

    @asynccontextmanager
    async def listening(self, tls=None):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._answer)
        async with serving_http(app, self.address, tls):
            yield self

    async def _answer(self, request):
        self.asked[request.path if request.method == "GET" else f"POST {request.path}"] += 1
        await self.hung.until(lambda hung: not hung)
        await anyio.sleep(self.delay)
        if self.key and self.guards(request.path) and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        route, self.request = request.path.replace("/", "_"), request
        method = getattr(self, request.method.lower() + route, None)
        answer = method() if method else 405 if getattr(self, "post" + route, None) else 404
        if inspect.isawaitable(answer):
            answer = await answer
        if isinstance(answer, int):
            return web.Response(status=answer)
        if isinstance(answer, str):
            return web.Response(text=answer)
        return answer if isinstance(answer, web.Response) else web.json_response(answer)

    def guards(self, path):
        return path.startswith("/v1")

    async def core(self):
        await self.core_hung.until(lambda hung: not hung)

    def get_v1_models(self):
        base = {"owned_by": self.owner, "root": "/models/llama", "max_model_len": 2048}
        return self._rows(base, {"owned_by": self.owner})

    def _rows(self, base, adapter):
        rows = [base | {"id": name} for name in self.names]
        rows += [adapter | {"id": name, "parent": self.names[0]} for name in self.adapters]
        return {"object": "list", "data": rows}


class _Recorded(StandIn):
    recording = None

    def reply(self, name):
        return json.loads((RECORDED / self.recording / f"{name}.json").read_text())

    def page(self, values):
        """The recorded metrics, with other values for the series that match each pattern. None removes them."""
        text = (RECORDED / self.recording / "metrics.txt").read_text()
        for pattern, value in values.items():
            text, found = re.subn(rf"(?m)^({pattern}.*) \S+\n", "" if value is None else rf"\1 {value}\n", text)
            assert found, pattern
        return text

    def get_v1_models(self):
        return self._rows(*self.reply("v1_models")["data"])


class Vllm(_Recorded):
    """`running` is the truth, and `shown` is what the last step put in the gauge."""

    recording, version, dev_mode, stats = "vllm-0.36.0", (0, 36), False, True
    shown, aborted, gauge_says_asleep, weight_version = 0, 0, False, "default"
    finished, counters = 0, False

    def step(self):
        self.steps, self.shown = self.steps + 1, self.running

    def get_version(self):
        return {"version": "{}.{}.0".format(*self.version)}

    def get_health(self):
        return 200

    async def get_health_generate(self):
        if self.version < (0, 35):
            return 404
        await self.core()
        return web.json_response({"status": "not_ready", "reason": "sleeping"}, status=503) if self.asleep else 200

    async def get_is_sleeping(self):
        if not self.dev_mode:
            return 404
        await self.core()
        return {"is_sleeping": self.asleep}

    async def get_weight_info(self):
        if not self.dev_mode:
            return 404
        await self.core()
        return {"weight_version": self.weight_version}

    def post_pause(self):
        self.asleep = True
        return 200

    def post_resume(self):
        self.asleep = False
        return 200

    def get_metrics_(self):
        """Only a test that asks for `counters` gets those of its calls, and the series by name."""
        if not self.counters:
            return 404
        calls = [(*("GET", *call.split())[-2:], count) for call, count in self.asked.items()]
        page = re.sub("(?m)^http_requests_total.*\n", "", self.get_metrics()) + "".join(
            f'http_requests_total{{handler="{route}",method="{method}",status="2xx"}} {count}\n'
            for method, route, count in calls
        )
        names = tuple(self.request.query.getall("name[]"))
        return "".join(line for line in page.splitlines(keepends=True) if line.startswith(names))

    def get_metrics(self):
        values = {
            "process_start_time_seconds": self.started,
            "process_open_fds": 30 + self.running,
            "vllm:num_requests_running": self.shown,
            'vllm:request_success_total.*"abort"': self.aborted,
            'vllm:request_success_total.*"length"': self.finished,
            "vllm:iteration_tokens_total_count": self.steps,
            'vllm:engine_sleep_state.*"awake"': int(not self.gauge_says_asleep),
        }
        return self.page(values | ({} if self.stats else {"vllm:": None}))

    async def post_v1_completions(self):
        await self.core()
        if self.asleep:
            return 503
        self.step()
        self.finished += 1
        return {"choices": [{"text": ",", "finish_reason": "length"}]}

    def post_v1_load_lora_adapter(self):
        return 400

    def post_reset_prefix_cache(self):
        return {"success": not self.running}


class SGLang(_Recorded):
    """`core_hung` is its scheduler."""

    recording, weight_version, mode, warming = "sglang-1.0.1", "default", "null", False
    metrics = memory_saver = False

    def __init__(self, **settings):
        self.detokenizer_hung, self._load = Latest(False), None
        super().__init__(**settings)

    def guards(self, path):
        return not path.startswith(("/health", "/ready", "/metrics"))

    def get_health(self):
        return 503 if self.warming else 200

    def get_ready(self):
        return 503 if self.asleep or self.warming else 200

    def get_model_info(self):
        return self.reply("model_info") | {"weight_version": self.weight_version, "disaggregation_mode": self.mode}

    async def get_server_info(self):
        await self.core()
        flags = {"api_key": self.key, "enable_metrics": self.metrics, "enable_memory_saver": self.memory_saver}
        return self.reply("server_info") | flags | {"startup_time": self.started}

    def get_v1_loads(self):
        if self._load is None or not (self.core_hung.value or self.asleep):
            self._load = self.reply("v1_loads")["loads"][0] | {
                "timestamp": time.time(),
                "num_running_reqs": self.running,
                "num_total_tokens": 9 * self.running,
                "total_prefill_uncached_tokens": 0 if self.warming else 1 + self.steps,
            }
        return {"loads": [self._load]}

    def get_metrics(self):
        active = {'sglang:http_requests_active.*"/v1/completions"': self.running}
        return self.page(active) if self.metrics else 404

    async def post_generate(self):
        await self.core()
        self.steps += 1
        await self.detokenizer_hung.until(lambda hung: not hung)
        return {"text": ","}


class Ollama(StandIn):
    def get_api_version(self):
        return {"version": "0.24.0"}

    def get_v1_models(self):
        return {"object": "list", "data": [{"id": name, "owned_by": "library"} for name in self.names] or None}

    async def post_api_show(self):
        return {"capabilities": ["embedding" if "embed" in (await self.request.json())["model"] else "completion"]}
