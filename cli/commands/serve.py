"""`serve`."""

import gc
import logging
from pathlib import Path
from typing import Annotated

import anyio
from typer import Option

from rollbook.discovery._support.open_files import raise_file_limit
from rollbook.discovery._support.secrets import secret_from_env
from rollbook.discovery.etcd import Settings
from rollbook.watchers import serve as server
from rollbook.watchers.sources.relay import DEFAULT_PORT

from ..options import EtcdOption
from ..output import say
from ..runner import command

File = Path | None

# Each write in flight is several objects. By default the collector would take them for old, and go through all it has.
_YOUNG_OBJECTS = 10_000


@command(log=logging.INFO, endless=True, uvloop=True)
async def serve(
    grpc: Annotated[str, Option(metavar="HOST:PORT", help="For gRPC clients and Envoy.")] = f"127.0.0.1:{DEFAULT_PORT}",
    http: Annotated[str | None, Option(metavar="HOST:PORT", help="Also serve the page, feeds and /metrics.")] = None,
    tls_cert: Annotated[File, Option(metavar="FILE", help="The server's certificate.")] = None,
    tls_key: Annotated[File, Option(metavar="FILE", help="Its key.")] = None,
    tls_client_ca: Annotated[File, Option(metavar="FILE", help="Admit only clients that this CA vouches for.")] = None,
    max_subscribers: Annotated[int, Option(min=1, metavar="N", help="Streams and requests at a time.")] = 10_000,
    etcd: EtcdOption = None,
) -> None:
    """Serve the fleet to Envoy, and to clients that have no etcd credentials or no Python.

    An address other than loopback needs ROLLBOOK_TOKEN or --tls-client-ca. The server is read-only unless
    ROLLBOOK_CONTROL_TOKEN is set. Each token can also come from a file, named by the same variable with _FILE.
    """
    raise_file_limit()
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
    access = server.Access(
        read_token=secret_from_env("ROLLBOOK_TOKEN"),
        control_token=secret_from_env("ROLLBOOK_CONTROL_TOKEN"),
        tls_cert=tls_cert,
        tls_key=tls_key,
        tls_client_ca=tls_client_ca,
    )
    async with server.serve(Settings.resolve(etcd), grpc, http, access, max_subscribers) as serving:
        say(f"gRPC on {serving.grpc}" + ("" if access.control_token else ", read-only"))
        if serving.http:
            say(f"HTTP on {'https' if tls_cert else 'http'}://{serving.http}/")
        await anyio.sleep_forever()
