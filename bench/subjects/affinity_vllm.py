"""Affinity against round robin on two vLLMs, as JSON. It must run where there is only loopback."""

import asyncio
import json
import random
import re
import statistics
import time
from contextlib import ExitStack

import aiohttp

from rollbook.watchers import watch
from rollbook.watchers.routing import pool, prompt_prefix
from rollbook.watchers.testing import MemoryFleet
from tests.engines.servers import START_TIMEOUT, Vllm
from tests.rig.pools import url_of
from tests.rig.processes import Process

DOCUMENTS, QUESTIONS, WORDS, CLIENTS = 8, 4, 130, 2
FLAGS = "--dtype", "float32", "--block-size", "32"  # Most CPUs only emulate bfloat16.
VOCABULARY = re.findall(r"\w+", "time year way day man thing life child world school state family group house water")


def prompts(seed):
    """Questions on documents that no engine has seen, in an order that is the same for every seed."""
    dice = random.Random(seed)
    documents = [" ".join(dice.choices(VOCABULARY, k=WORDS)) for _ in range(DOCUMENTS)]
    asked = [f"{document}\nQuestion {number}:" for document in documents for number in range(QUESTIONS)]
    return random.Random(0).sample(asked, len(asked))


async def counters(session, engines):
    """The tokens that were found in the prefix caches, and those that were looked up."""
    text = "".join([await (await session.get(f"{engine.url}/metrics")).text() for engine in engines])
    return [
        sum(map(float, re.findall(rf"(?m)^vllm:prefix_cache_{name}_total\S* (\S+)", text)))
        for name in ("hits", "queries")
    ]


async def first_token(session, url, body):
    started = time.perf_counter()
    async with session.post(f"{url}/v1/completions", json=body, raise_for_status=True) as answer:
        await answer.content.readany()
        waited = time.perf_counter() - started
        await answer.read()
    return waited * 1e3


async def measure(session, engines, workers, seed, choice):
    remaining, waits = iter(prompts(seed)), []

    async def client():
        for prompt in remaining:
            body = engines[0].request(1, prompt)
            async with workers.acquire(**choice(body)) as ticket:
                waits.append(await first_token(session, ticket.client, body))

    before = await counters(session, engines)
    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    hits, queries = (now - then for now, then in zip(await counters(session, engines), before, strict=True))
    return {"hits": 100 * hits / queries, "median": statistics.median(waits), "mean": statistics.mean(waits)}


async def main():
    engines, memory = [Vllm("vllm-0.36.0", False, *FLAGS) for _ in range(2)], MemoryFleet()
    with ExitStack() as stack:
        for process in [stack.enter_context(Process(*engine.command, env=engine.env)) for engine in engines]:
            await process.says("Application startup complete", START_TIMEOUT)
        for number, engine in enumerate(engines):
            memory.add(engine.model, url=engine.url, id=number + 1)
        async with aiohttp.ClientSession() as session, watch(memory) as fleet, pool(fleet, url_of) as workers:
            await asyncio.gather(*(first_token(session, each.url, each.request(1)) for each in engines))
            in_turn = await measure(session, engines, workers, 1, lambda _: {"strategy": "round_robin"})
            by_prefix = await measure(session, engines, workers, 2, lambda body: {"affinity": prompt_prefix(body)})
    print(json.dumps({"round robin": in_turn, "affinity": by_prefix}))


asyncio.run(main())
