"""A real llama-server, on a model of random weights that is small enough to make on the spot."""

import json

import gguf
import numpy as np

from .ports import free_port
from .programs import conda

WIDTH, LAYERS, HEADS, FEED_FORWARD = 64, 2, 4, 128


def _finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_tiny_model(path, embeds=False):
    writer = gguf.GGUFWriter(path, "llama")
    if embeds:
        writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_context_length(32768)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_feed_forward_length(FEED_FORWARD)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    letters = ["▁", *"abcdefghijklmnopqrstuvwxyz"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters]
    kind = gguf.TokenType
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types(
        [kind.UNKNOWN, kind.CONTROL, kind.CONTROL, *[kind.BYTE] * 256, *[kind.NORMAL] * len(letters)]
    )
    dice = np.random.default_rng(0)
    shapes = {"token_embd": (len(tokens), WIDTH), "output_norm": (WIDTH,), "output": (len(tokens), WIDTH)}
    for layer in range(LAYERS):
        shapes |= {f"blk.{layer}.{name}_norm": (WIDTH,) for name in ("attn", "ffn")}
        shapes |= {f"blk.{layer}.attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
        shapes |= {f"blk.{layer}.ffn_{name}": (FEED_FORWARD, WIDTH) for name in ("gate", "up")}
        shapes[f"blk.{layer}.ffn_down"] = (WIDTH, FEED_FORWARD)
    for name, shape in shapes.items():
        weights = dice.normal(0, 1 if len(shape) == 1 else 0.5, shape).astype(np.float32)
        if name == "output":
            weights[: -len(letters)] = 0  # So that it says only letters, and never broken UTF-8.
        writer.add_tensor(f"{name}.weight", weights)
    _finish(writer)
    return path


def write_tiny_adapter(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 1.0)
    writer.add_tensor("blk.0.attn_q.weight.lora_a", np.zeros((4, WIDTH), np.float32))
    writer.add_tensor("blk.0.attn_q.weight.lora_b", np.zeros((WIDTH, 4), np.float32))
    _finish(writer)
    return path


class Llama:
    """The command line and address of one server."""

    def __init__(self, model, *flags):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        fixed = "--host 127.0.0.1 --alias tiny --offline --threads 1 --threads-http 16 --parallel 4 --ctx-size 65536"
        self.command = [conda("llama-server"), "--model", model, "--port", port, *fixed.split(), *flags]


def chat(tokens, stream=True):
    messages = [{"role": "user", "content": "hello"}]
    return {
        "model": "tiny",
        "messages": messages,
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": stream,
    }


async def is_whole(response):
    """Whether a streamed answer ran to its end."""
    events = [line[6:] for line in (await response.text()).splitlines() if line.startswith("data: ")]
    last = json.loads(events[-2]) if events[-1:] == ["[DONE]"] else {}
    return [choice["finish_reason"] for choice in last.get("choices", ())] == ["length"]
