"""How a measured process talks to the benchmark: a line of JSON for each event, with its clocks."""

import asyncio
import json
import os
import sys
import time


def report(event, **fields):
    now = time.monotonic()
    with open("/proc/self/statm") as memory:
        resident = int(memory.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
    print(json.dumps({"event": event, "at": now, "cpu": time.process_time(), "mib": resident, **fields}), flush=True)


async def requests():
    reader = asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), sys.stdin)
    async for line in reader:
        yield line.decode().strip()
