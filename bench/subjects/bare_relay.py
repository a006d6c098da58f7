"""The relay's floor: bare grpc.aio writes of the same bytes to every subscriber, on the event loop that `serve` has."""

import asyncio
import sys

import grpc
import uvloop
from protocol import report, requests


async def main(payload):
    pulse = asyncio.Event()

    async def watch(_, context):
        while True:
            await context.write(payload)
            await pulse.wait()

    server = grpc.aio.server()
    handlers = {"Watch": grpc.unary_stream_rpc_method_handler(watch)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("rollbook.v1.Discovery", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    report("listening", address=f"127.0.0.1:{port}")
    async for _ in requests():
        pulse.set()
        pulse.clear()


uvloop.run(main(bytes(int(sys.argv[1]))))
