"""Stand-ins for vLLM 0.36.0 and SGLang 1.0.1, which need a GPU.

Paths, fields, status codes and metric names follow those projects' source: in vLLM, `entrypoints/serve`,
`entrypoints/openai/models/serving.py` and `v1/metrics/loggers.py`; in SGLang, `srt/entrypoints/http_server.py`
and `srt/observability/metrics_collector.py`.
"""

import time
from collections import Counter
from contextlib import asynccontextmanager

from aiohttp import web

from rollbook.discovery._support.http import serving_http
from rollbook.discovery._support.latest import Latest

from .ports import free_port


class StandIn:
    """Any OpenAI-compatible server."""

    owner = "someone"

    def __init__(self, key=None):
        self.address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{self.address}"
        self.key, self.names, self.adapters = key, ["llama"], []
        self.running = self.steps = 0
        self.asleep = False
        self.started = time.time()
        self.hung, self.asked = Latest(False), Counter()

    @asynccontextmanager
    async def listening(self):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._answer)
        async with serving_http(app, self.address):
            yield self

    async def _answer(self, request):
        self.asked[request.path] += 1
        await self.hung.until(lambda hung: not hung)
        if self.key and self.guards(request.path) and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        method = getattr(self, "get" + request.path.replace("/", "_"), None)
        answer = method() if method else 404
        if isinstance(answer, int):
            return web.Response(status=answer)
        if isinstance(answer, str):
            return web.Response(text=answer)
        return answer if isinstance(answer, web.Response) else web.json_response(answer)

    def guards(self, path):
        return path.startswith("/v1")

    def get_v1_models(self):
        common = {"object": "model", "created": time.time_ns(), "owned_by": self.owner}
        base = [{"id": name, "root": "/models/llama", "parent": None, "max_model_len": 8192} for name in self.names]
        loras = [
            {"id": name, "root": f"/loras/{name}", "parent": self.names[0], "max_model_len": None}
            for name in self.adapters
        ]
        return {"object": "list", "data": [common | row for row in base + loras]}


class Vllm(StandIn):
    owner, has_health_generate, refusal = "vllm", True, None

    def get_health(self):
        return 200

    def get_health_generate(self):
        if not self.has_health_generate:
            return 404
        if reason := "sleeping" if self.asleep else self.refusal:
            return web.json_response({"status": "not_ready", "reason": reason, "message": "..."}, status=503)
        return 200

    def get_metrics(self):
        lines = ["# HELP vllm:num_requests_running Requests in a batch.", f"process_start_time_seconds {self.started}"]
        cache = 'block_size="16",num_cpu_blocks="None",num_gpu_blocks="4096"'
        for engine in "01":
            labels = f'engine="{engine}",model_name="llama"'
            lines += [
                f"vllm:num_requests_running{{{labels}}} {self.running if engine == '0' else 0}.0",
                f"vllm:num_requests_waiting{{{labels}}} 0.0",
                f'vllm:num_requests_waiting_by_reason{{{labels},reason="capacity"}} 7.0',
                f"vllm:iteration_tokens_total_count{{{labels}}} {self.count_steps()}.0",
                f'vllm:engine_sleep_state{{{labels},sleep_state="awake"}} {int(not self.asleep)}.0',
                f'vllm:engine_sleep_state{{{labels},sleep_state="weights_offloaded"}} {int(self.asleep)}.0',
                f'vllm:cache_config_info{{{cache},engine="{engine}"}} 1.0',
            ]
        return "\n".join(lines) + "\n"

    def count_steps(self):
        return self.steps

    def get_reset_prefix_cache(self):
        return {"success": not self.running}


class SGLang(StandIn):
    owner, weight_version, mode = "sglang", "default", "null"

    def guards(self, path):
        return not path.startswith(("/health", "/ready", "/metrics"))

    def get_ready(self):
        return 503 if self.asleep else 200

    def get_model_info(self):
        return {
            "model_path": "/models/llama",
            "served_model_name": self.names[0],
            "weight_version": self.weight_version,
            "tool_call_parser": "llama3",
            "reasoning_parser": None,
            "disaggregation_mode": self.mode,
        }

    def get_server_info(self):
        return {
            "launch_command": f"python -m sglang.launch_server --api-key {self.key}",
            "max_total_num_tokens": 65536,
            "max_running_requests": None,
            "max_prefill_tokens": 16384,
            "page_size": 64,
            "dp_size": 2,
            "disaggregation_bootstrap_port": 8998,
            "enable_metrics": True,
            "startup_time": self.started,
            "internal_states": [{"effective_max_running_requests_per_dp": 48}] * 2,
        }

    def get_metrics(self):
        return "".join(
            f'sglang:num_running_reqs{{model_name="llama",tp_rank="0",priority="{priority}"}} {self.running}.0\n'
            for priority in ("", "1")
        )
