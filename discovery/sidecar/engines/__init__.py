"""One small module for each engine, behind the interface of `Engine`."""

from .client import Client
from .llama import LlamaServer
from .openai import Engine
from .sglang import SGLang
from .vllm import Vllm

_BY_OWNER: dict[str, type[Engine]] = {"vllm": Vllm, "sglang": SGLang, "llamacpp": LlamaServer}


async def detect(client: Client) -> Engine:
    """Each engine signs the rows of `/v1/models`. Any other is taken as plainly OpenAI-compatible."""
    owner = (await Engine(client).models())[0].owned_by
    return _BY_OWNER.get(owner or "", Engine)(client)
