"""`serve`, reporting each time that all its xDS clients have ACKed an update of endpoints."""

import asyncio
import sys

import uvloop
from protocol import report

from rollbook.discovery.etcd import Settings
from rollbook.watchers.outputs.xds.resources import ENDPOINTS
from rollbook.watchers.serve import serve
from rollbook.watchers.serve.ads.exchange import AdsExchange

endpoints, clients = sys.argv[1], int(sys.argv[2])
hear, acked = AdsExchange.hear, set()


def hear_and_report(exchange, request):
    if request.type_url == ENDPOINTS and request.response_nonce and not request.HasField("error_detail"):
        acked.add(exchange)
        if len(acked) == clients:
            acked.clear()
            report("acked")
    return hear(exchange, request)


async def main():
    AdsExchange.hear = hear_and_report
    async with serve(Settings.resolve(endpoints), "127.0.0.1:0") as serving:
        report("listening", address=serving.grpc)
        await asyncio.Event().wait()


uvloop.run(main())
