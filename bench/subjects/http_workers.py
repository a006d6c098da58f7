"""Many workers in one process. Each has a port of its own, so that no connection can serve two, as in a real fleet."""

import asyncio
import sys

from aiohttp import web
from protocol import report

from rollbook.discovery._support.open_files import raise_file_limit


async def answer(_):
    return web.json_response({"success": True})


async def main():
    raise_file_limit()
    app = web.Application()
    app.router.add_post("/reset", answer)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    for _ in range(int(sys.argv[1])):
        await web.TCPSite(runner, "127.0.0.1", 0).start()
    report("listening", ports=[port for _, port in runner.addresses])
    await asyncio.Event().wait()


asyncio.run(main())
