"""Reset the prefix cache of every replica of a model, as after a weight update.

python examples/reset_cache.py llama-3-8b /reset_prefix_cache    # vLLM, in development mode
python examples/reset_cache.py llama-3-8b /flush_cache           # SGLang
"""

import asyncio
import sys

from rollbook.discovery import connect
from rollbook.watchers import Selector, watch
from rollbook.watchers.routing import broadcast, http_request


async def main(model: str, path: str) -> bool:
    async with connect() as etcd, watch(etcd) as fleet, http_request("POST", path) as reset:
        # A paused or cordoned replica would otherwise return with the old cache.
        result = await broadcast(fleet, reset, Selector(model=model), include_resting=True, timeout=10)
    for name, outcome in result.outcomes.items():
        print(name, outcome.error or "reset")
    for name in (*result.skipped, *result.joined):
        print(name, "was not reached")
    return result.ok


if __name__ == "__main__":
    sys.exit(0 if asyncio.run(main(*sys.argv[1:])) else 1)
