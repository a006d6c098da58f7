"""One HTTP server that stands for many workers, each under its own path."""

import asyncio

from aiohttp import web
from protocol import report


async def answer(_):
    return web.json_response({"success": True})


async def main():
    app = web.Application()
    app.router.add_post("/{worker}/reset", answer)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start()
    report("listening", port=runner.addresses[0][1])
    await asyncio.Event().wait()


asyncio.run(main())
