"""`dev`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

import anyio
from anyio import to_thread
from typer import Option

from rollbook.discovery import Credentials, Etcd, RollbookError, connect
from rollbook.discovery._support.tasks import background
from rollbook.discovery.etcd.local import find_etcd, local_etcd

from ..output import say, warn
from ..runner import command

File = Path | None


@command(endless=True)
async def dev(
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="On 127.0.0.1; 0 picks a free one.")] = 2379,
    data_dir: Annotated[File, Option(metavar="DIR", help="Keep the data here. By default it is thrown away.")] = None,
) -> None:
    """Run a one-member etcd on loopback, until interrupted."""
    async with private_etcd(port, data_dir) as etcd:
        say(f"export ETCD_ENDPOINTS={etcd.settings.addresses[0]}")
        warn("etcd is ready; Ctrl-C stops it")
        await anyio.sleep_forever()


@asynccontextmanager
async def private_etcd(port: int = 0, data_dir: Path | None = None) -> AsyncIterator[Etcd]:
    binary = await to_thread.run_sync(find_etcd, warn, abandon_on_cancel=True)
    with local_etcd(binary, port, data_dir) as local:

        async def notice_exit() -> None:
            await to_thread.run_sync(local.process.wait, abandon_on_cancel=True)
            raise RollbookError(f"etcd has exited; its last words: {local.last_words()}")

        async with background() as tasks:
            tasks.start_soon(notice_exit)
            direct = connect(local.address, timeout=30, key_prefix="", credentials=Credentials(), cache_dir="")
            async with direct as etcd:
                yield etcd
