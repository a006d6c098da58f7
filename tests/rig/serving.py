"""`rollbook serve`, in this process."""

from contextlib import asynccontextmanager

from rollbook.discovery._support.timing import DEFAULT_TIMING
from rollbook.discovery.etcd import Settings
from rollbook.watchers.serve import serve


@asynccontextmanager
async def served(endpoints, grpc="127.0.0.1:0", timing=DEFAULT_TIMING, **options):
    async with serve(Settings.resolve(endpoints, timing=timing), grpc, "127.0.0.1:0", **options) as serving:
        yield serving
