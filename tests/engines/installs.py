"""The makers' own wheels of vLLM and SGLang, without their GPU dependencies, and a small model."""

import json
import os
import re
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from rollbook.discovery.etcd.local import conda_program
from tests.rig.programs import BIN, CACHE, alone, conda

VERSIONS = "vllm-0.33.0", "vllm-0.36.0", "sglang-0.5.23", "sglang-1.0.1"
MODEL, ADAPTER = CACHE / "smol", CACHE / "smol-adapter"
_SGLANG_CAN_DO_WITHOUT = (
    "cuda|flash|humming|nvidia-(cut|math)|nvshmem|quack|sgl-|sglang-kernel|tilelang|torch|timm|kernels|modelscope"
    "|datasets|apache|py-spy|smg|tml|deepseek|decord|av"
)
_DOWNLOAD = """
import sys, huggingface_hub
files = ["*.json", "model.safetensors"]
huggingface_hub.snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", local_dir=sys.argv[1], allow_patterns=files)
"""


def isolated(*command):
    """The command line that runs a program in a new network namespace, which has only loopback."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", "--net", *as_root, "sh", "-c", 'ip link set lo up && exec "$@"', "-", *map(str, command)]


def python_of(version):
    return CACHE / version / "bin/python"


def install_all(versions=VERSIONS):
    with alone("engines"), ThreadPoolExecutor(2) as threads:
        python = conda_program("python=3.11", "python3.11", print)
        list(threads.map(partial(_install, python), versions))
        if not (ADAPTER / "adapter_config.json").exists():
            quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
            subprocess.run([python_of(versions[0]), "-c", _DOWNLOAD, MODEL], check=True, env=os.environ | quiet)
            _write_adapter()
    for program in "etcd", "llama-server", "ollama", "traefik":
        conda(program)


def _install(python, version):
    home, (engine, _, number) = CACHE / version, version.partition("-")
    if (home / "ready").exists():
        return
    print(f"installing {version} into {home}", flush=True)
    subprocess.run([python, "-m", "venv", "--clear", home], check=True)
    # torch goes through pip, which can be set up to take a CPU build.
    pip = [python_of(version), "-m", "pip", "install", "-qq", "--no-compile", "--disable-pip-version-check"]
    subprocess.run([*pip, "torch==2.13.0"], check=True)
    uv, there = [BIN / "uv", "pip"], ["-q", "-p", python_of(version)]
    subprocess.run([*uv, "install", *there, "--no-deps", f"{engine}=={number}"], check=True)
    (metadata,) = home.glob(f"lib/python3*/site-packages/{engine}-*.dist-info/METADATA")
    needs = [each for each in re.findall(r"(?m)^Requires-Dist: (.*)", metadata.read_text()) if "extra ==" not in each]
    if engine == "vllm":  # Its GPU dependencies are listed from torch on.
        needs = needs[: next(index for index, each in enumerate(needs) if each.startswith("torch=="))]
    else:
        needs = [each for each in needs if not re.match(_SGLANG_CAN_DO_WITHOUT, each, re.IGNORECASE)]
        needs += "dill", "apache-tvm-ffi==0.1.11"
    subprocess.run([*uv, "install", *there, *needs], check=True, cwd=home)
    if engine == "vllm":
        subprocess.run([*uv, "uninstall", *there, "triton"], check=True)
    (home / "ready").touch()


def _write_adapter(rank=8):
    """A LoRA of zeros, in PEFT's layout."""
    config = json.loads((MODEL / "config.json").read_text())
    width, tensors, end = config["hidden_size"], {}, 0
    for layer in range(config["num_hidden_layers"]):
        for half, shape in ("A", [rank, width]), ("B", [width, rank]):
            name = f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{half}.weight"
            tensors[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * rank * width]}
    header = json.dumps(tensors).encode()
    ADAPTER.mkdir(exist_ok=True)
    (ADAPTER / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(end))
    peft = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["o_proj"], "bias": "none"}
    (ADAPTER / "adapter_config.json").write_text(json.dumps(peft))
