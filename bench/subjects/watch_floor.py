"""The floor: a bare grpc.aio list and watch that parses no record."""

import asyncio
import os
import runpy
from pathlib import Path
from types import SimpleNamespace

import grpc
from protocol import report, requests

# By its path, so that the rest of rollbook is not imported.
pb = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "discovery/etcd/etcd_pb2.py"))


async def main():
    report("started")
    channel = grpc.aio.insecure_channel(os.environ["ETCD_ENDPOINTS"], [("grpc.max_receive_message_length", -1)])
    span = {"key": b"v1/instances/", "range_end": b"v1/mdc0"}
    stream = channel.stream_stream("/etcdserverpb.Watch/Watch", pb.Watch.SerializeToString, pb.WatchReply.FromString)()
    await stream.write(pb.Watch(create=span))
    await stream.read()
    listing = channel.unary_unary("/etcdserverpb.KV/Range", pb.Range.SerializeToString, pb.RangeReply.FromString)
    kept = await listing(pb.Range(**span))
    report("synced", keys=len(kept.kvs))
    async for marker in requests():
        report("armed")
        while marker.encode() not in (await stream.read()).events[-1].kv.value:
            pass
        report("seen")


asyncio.run(main())
