"""How to start each real engine, and what to ask of it."""

import json
import tempfile
from pathlib import Path
from shlex import split

from tests.rig.llama import Llama, write_tiny_adapter, write_tiny_model
from tests.rig.ports import free_port
from tests.rig.processes import children
from tests.rig.programs import CACHE

from .installs import ADAPTER, MODEL, python_of

START_TIMEOUT = 300
ADMIN_KEY = "hunter2"
ON_CPU = Path(__file__).with_name("on_cpu")


class Server:
    """`full` turns on metrics, LoRA, pause and sleep. Without it, only the flags that a CPU needs are given."""

    model, tokens, endless, long_prompt = "smol", 50, 1900, 300
    core = None
    """The title of the process that computes, if that is not the main one."""

    def __init__(self, version, full, *flags):
        self.version, self.full, self.port = version, full, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.env = {"HF_HUB_OFFLINE": "1"}
        self.command = [str(each) for each in (*self.line(), *flags)]

    def request(self, tokens, prompt="Once upon a time", model=None):
        return {
            "model": model or self.model,
            "prompt": prompt,
            "max_tokens": tokens,
            "ignore_eos": True,
            "stream": True,
        }

    def _serving(self):
        return "--served-model-name", self.model, "--host", "127.0.0.1", "--port", self.port


class Vllm(Server):
    core = "VLLM::EngineCor"
    pause, resume = ("/pause?mode=keep&clear_cache=false", None), "/resume"
    load, unload = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"

    def line(self):
        self.env |= dict.fromkeys(("VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT"), str(CACHE / self.version / "cache"))
        yield from (python_of(self.version), ON_CPU / "vllm_on_cpu.py", "serve", MODEL, *self._serving())
        yield from split("--enforce-eager --max-model-len 2048 --kv-cache-memory-bytes 268435456 --max-num-seqs 8")
        if self.version == "vllm-0.33.0":
            self.env["VLLM_USE_V2_MODEL_RUNNER"] = "0"
            yield from ("-cc", json.dumps({"custom_ops": ["none"]}))
        if self.full:
            self.env |= {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
            yield "--enable-lora"


class SGLang(Server):
    core = "sglang::schedul"
    pause, resume = ("/pause_generation", {"mode": "in_place"}), "/continue_generation"
    load, unload = "/load_lora_adapter", "/unload_lora_adapter"

    def line(self):
        self.env["SGLANG_CACHE_DIR"] = str(CACHE / self.version / "cache")
        yield from (python_of(self.version), ON_CPU / "sglang_on_cpu.py", "--model-path", MODEL, *self._serving())
        yield from split("--device cpu --attention-backend torch_native --sampling-backend pytorch")
        yield from split("--grammar-backend none --disable-overlap-schedule --max-total-tokens 8192")
        yield from split("--context-length 2048 --max-running-requests 8")
        if self.full:
            yield from ("--admin-api-key", ADMIN_KEY)  # Without one, 1.0.1 refuses to pause or to load an adapter.
            yield from split("--enable-metrics --enable-lora --lora-backend torch_native --max-lora-rank 8")
            yield from ("--lora-target-modules", "o_proj")


class LlamaServer(Server):
    model, tokens, endless, long_prompt = "tiny", 2500, 16000, 8000

    def line(self):
        self._folder = tempfile.TemporaryDirectory()
        model, adapter = Path(self._folder.name, "tiny.gguf"), write_tiny_adapter(Path(self._folder.name, "sql.gguf"))
        flags = ["--metrics", "--lora", adapter, "--sleep-idle-seconds", "3"] if self.full else []
        return [*Llama(write_tiny_model(model), *flags).command, "--port", self.port]


def server(version, full, *flags):
    return {"vllm": Vllm, "sglang": SGLang, "llama": LlamaServer}[version.partition("-")[0]](version, full, *flags)


def adapter_request():
    return {"lora_name": "sql", "lora_path": str(ADAPTER)}


def descendant(pid, title):
    """By the name that it shows in `ps`."""
    for child in children(pid):
        if Path(f"/proc/{child}/comm").read_text().strip() == title:
            return child
        if found := descendant(child, title):
            return found
    return None
