"""One small module for each engine, behind the interface of `Engine`."""

from .client import NO_SUCH_ROUTE, Client
from .engine import Engine, rows_in
from .llama import LlamaServer
from .ollama import Ollama
from .openai import OpenAiServer, required_rows
from .sglang import SGLang
from .vllm import Vllm

_BY_OWNER: dict[str, type[Engine]] = {"vllm": Vllm, "vllm-frontend-rs": Vllm, "sglang": SGLang, "llamacpp": LlamaServer}


async def detect(client: Client) -> Engine:
    """Most engines sign the rows of `/v1/models`. Ollama puts the model's publisher there."""
    reply = await client.get("/v1/models")
    if reply.status in NO_SUCH_ROUTE or (reply.ok and rows_in(reply.json) is None):
        return OpenAiServer(client, [])
    rows = required_rows(reply)
    if kind := _BY_OWNER.get(rows[0].owned_by):
        return kind(client, rows)
    version = await client.optional("/api/version")
    is_ollama = version and isinstance(told := version.json, dict) and told.keys() == {"version"}
    return (Ollama if is_ollama else OpenAiServer)(client, rows)
