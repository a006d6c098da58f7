"""`rollbook serve`, in this process."""

from contextlib import asynccontextmanager

from rollbook.discovery.etcd import Settings
from rollbook.watchers.serve import serve


@asynccontextmanager
async def served(endpoints, grpc="127.0.0.1:0", **options):
    async with serve(Settings.resolve(endpoints), grpc, "127.0.0.1:0", **options) as serving:
        yield serving
