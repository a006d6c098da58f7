"""A Dynamo worker or frontend. Each line of input calls a method of `Node`."""

import asyncio
import json
import os
import sys
import tempfile
from pathlib import Path

from dynamo import _core as dynamo

ROLES = {
    "aggregated": dynamo.WorkerType.Aggregated,
    "prefill": dynamo.WorkerType.Prefill,
    "decode": dynamo.WorkerType.Decode,
}


def write_model_folder(folder):
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": 8192}
    files = {
        "config.json": config | {"eos_token_id": 1, "bos_token_id": 0, "vocab_size": 2},
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [],
            "model": {"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": []},
        },
        "tokenizer_config.json": {"chat_template": "{{ messages }}"},
    }
    for name, content in files.items():
        draft = Path(folder) / f".{os.getpid()}"  # The workers of one model share the folder.
        draft.write_text(json.dumps(content))
        draft.replace(Path(folder) / name)


class Node:
    def __init__(self, folder):
        self.folder = folder
        self.runtime = dynamo.DistributedRuntime(asyncio.get_running_loop(), "etcd", "tcp", event_plane="zmq")
        self.endpoint = self.runtime.endpoint(sys.argv[1])
        self.client = self.router = self.serving = self.metrics = None
        self.requests = 0

    async def _register(self, role, **options):
        kind = dynamo.ModelType.Prefill if role == "prefill" else dynamo.ModelType.Chat | dynamo.ModelType.Completions
        arguments = dynamo.ModelInput.Tokens, kind, self.endpoint, self.folder, "demo/Model-X"
        await dynamo.register_model(*arguments, worker_type=ROLES[role], kv_cache_block_size=16, **options)

    async def serve(self, role="aggregated", needs=(), **fields):
        async def echo(request):
            self.requests += 1
            yield {"token_ids": [0], "finish_reason": "stop"} if "token_ids" in request else request

        config = dynamo.ModelRuntimeConfig()
        for name, value in fields.items():
            setattr(config, name, set(value) if name == "taints" else value)
        await self._register(role, runtime_config=config, needs=[[ROLES[each]] for each in needs])
        self.serving = asyncio.ensure_future(self.endpoint.serve_endpoint(echo))
        return f"{self.endpoint.connection_id():x}"

    async def served(self):
        return self.requests

    async def publish_metrics(self):
        self.metrics = dynamo.WorkerMetricsPublisher()
        await self.metrics.create_endpoint(self.endpoint)
        self.metrics.publish(0, kv_used_blocks=1)

    async def sleep(self):
        """What Dynamo's engines do to discovery when they sleep."""
        await self.endpoint.unregister_endpoint_instance()

    async def wake(self):
        await self.endpoint.register_endpoint_instance()

    async def serve_http(self, port, mode):
        """The frontend, as `python -m dynamo.frontend` starts it."""
        routing = dynamo.RouterConfig(getattr(dynamo.RouterMode, mode), dynamo.KvRouterConfig(use_kv_events=False))
        arguments = dynamo.EntrypointArgs(
            dynamo.EngineType.Dynamic, http_host="127.0.0.1", http_port=port, router_config=routing
        )
        engine = await dynamo.make_engine(self.runtime, arguments)
        self.serving = asyncio.ensure_future(dynamo.run_input(self.runtime, "http", engine))

    async def add_lora(self, name):
        await self._register("aggregated", lora_name=name, base_model_path=self.folder)

    async def remove_lora(self, name):
        await dynamo.unregister_model(self.endpoint, lora_name=name)

    async def set_taints(self, taints):
        await dynamo.update_model_taints(self.endpoint, set(taints))

    async def stop(self):
        self.runtime.shutdown()
        await self.serving

    async def instances(self):
        self.client = self.client or await self.endpoint.client()
        return sorted(f"{each:x}" for each in self.client.instance_ids())

    async def call(self, worker):
        return [reply.data() async for reply in await self.client.direct({"hello": 1}, int(worker, 16))]

    async def joined(self, key, value):
        await self.instances()
        return [f"{each:x}" for each in await self.client.wait_for_instances_by_runtime_data(key, value, 1, 30)]

    async def route(self, taint=None):
        """The worker that the one long-lived router picks, and the data-parallel ranks that it knows."""
        self.router = self.router or dynamo.KvRouter(self.endpoint, 16, dynamo.KvRouterConfig(use_kv_events=False))
        try:
            constraints = dynamo.RoutingConstraints({taint} if taint else set())
            picked, *_ = await self.router.best_worker([1], routing_constraints=constraints)
        except Exception:
            return None
        return [f"{picked:x}", len(await self.router.get_potential_loads([1]))]

    async def accepts(self, card):
        return dynamo.ModelDeploymentCard.from_json_str(card).runtime_config() is not None


async def main(folder):
    write_model_folder(folder)
    node = Node(folder)
    while line := await asyncio.to_thread(sys.stdin.readline):
        number, method, arguments = json.loads(line)
        answer = json.dumps(await getattr(node, method)(**arguments))
        print(f"answer {number}: {answer}\n", end="", flush=True)  # In one write, so that no reader sees half.


asyncio.run(main(tempfile.gettempdir()))
