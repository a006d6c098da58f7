"""`register`."""

import gc
import logging
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from rollbook.discovery import InvalidInput, Parallel, connect
from rollbook.discovery._support.addresses import parse_address
from rollbook.discovery._support.http import serving_http
from rollbook.discovery._support.latest import Latest
from rollbook.discovery._support.open_files import file_limit, raise_file_limit
from rollbook.discovery._support.tasks import background
from rollbook.discovery.sidecar import WorkerSpec, read_card_file, read_config_file, run_sidecar
from rollbook.discovery.sidecar.config import worker_spec
from rollbook.discovery.sidecar.health import has_started, health_app, is_ready, notify_systemd
from rollbook.discovery.sidecar.listings import Listings
from rollbook.discovery.sidecar.preflight import files_needed

from ..options import EtcdOption
from ..runner import command, stop_gracefully

Text = str | None


@command(log=logging.INFO, endless=True)
async def register(
    launch: Annotated[
        list[str] | None, Argument(metavar="[-- COMMAND...]", help="An engine to launch, and to stop.")
    ] = None,
    url: Annotated[
        Text, Option("--url", metavar="URL", help="The engine, as http://HOST:PORT or tcp://IP:PORT/PATH.")
    ] = None,
    advertise: Annotated[Text, Option(metavar="URL", help="Where frontends reach it, if that differs.")] = None,
    endpoint: Annotated[Text, Option(metavar="NS.COMPONENT.NAME", help="[default: default.backend.generate]")] = None,
    model: Annotated[Text, Option(metavar="NAME", help="The model's name, in place of the engine's.")] = None,
    role: Annotated[Text, Option("--role", metavar="ROLE", help="aggregated, prefill, decode or encode.")] = None,
    card: Annotated[Path | None, Option(metavar="FILE", help="Card fields that override the engine's.")] = None,
    config: Annotated[Path | None, Option(metavar="FILE", help="One worker or several, in TOML, YAML or JSON.")] = None,
    taint: Annotated[list[str] | None, Option("--taint", metavar="TAINT", help="Repeatable.")] = None,
    weight: Annotated[float | None, Option(metavar="N", help="Its traffic beside other workers. [default: 1]")] = None,
    label: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Repeatable.")] = None,
    id: Annotated[Text, Option(metavar="HEX", help="[default: from the endpoint and the URL]")] = None,
    ttl: Annotated[
        float | None, Option(metavar="SECONDS", help="The lease's. [default: ETCD_LEASE_TTL, or 10]")
    ] = None,
    probe: Annotated[
        Text, Option(metavar="KIND", help="engine, a /path, grpc[:SERVICE], tcp or none. [default: engine]")
    ] = None,
    probe_url: Annotated[
        Text, Option(metavar="URL", help="Where the engine's health and metrics are, if not at --url.")
    ] = None,
    ca_file: Annotated[Text, Option(metavar="FILE", help="The CA of an engine that speaks TLS, as PEM.")] = None,
    probe_interval: Annotated[float | None, Option(metavar="SECONDS", help="[default: 2]")] = None,
    hang_timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="A hung engine is unhealthy within this. [default: 20]")
    ] = None,
    drain_timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="For requests, on SIGTERM. [default: 30]")
    ] = None,
    stop_timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="For COMMAND, before SIGKILL. [default: 10]")
    ] = None,
    pass_env: Annotated[
        list[str] | None, Option(metavar="NAME", help="A variable with a secret of rollbook's that COMMAND needs.")
    ] = None,
    group: Annotated[Text, Option(metavar="NAME", help="Routable only while all of this group is.")] = None,
    rank: Annotated[int | None, Option(metavar="R", help="In the group, from 0.")] = None,
    size: Annotated[int | None, Option(metavar="N", help="Of the group.")] = None,
    parallel: Annotated[
        Text, Option(metavar="dp=2,tp=8,...", help="In place of --size; also pp, pcp, ep, devices_per_node.")
    ] = None,
    launch_number: Annotated[
        int | None, Option("--launch", metavar="N", help="Only the group's highest launch counts.")
    ] = None,
    headless: Annotated[bool, Option("--headless", help="A member that takes no traffic.")] = False,
    health: Annotated[Text, Option(metavar="HOST:PORT", help="Serve the sidecar's /livez and /readyz here.")] = None,
    etcd: EtcdOption = None,
) -> int:
    """Register an engine, and keep its card and availability current.

    \b
      rollbook register --url http://10.0.0.7:8000
      rollbook register --url http://0.0.0.0:8000 -- vllm serve Qwen/Qwen3-8B

    An API key is read from ROLLBOOK_ENGINE_API_KEY or ROLLBOOK_ENGINE_API_KEY_FILE. On SIGTERM it withdraws,
    waits for requests in flight, and stops COMMAND. A second signal skips the wait.
    """
    sizes = {
        name: int(value) if value.isdecimal() and len(value) < 19 else value
        for name, value in _pairs("--parallel", parallel.split(",") if parallel else None).items()
    }
    if unknown := sizes.keys() - set(Parallel.__struct_fields__):
        raise InvalidInput(f"--parallel has {min(unknown)!r}; it takes {', '.join(Parallel.__struct_fields__)}")
    flags = _given(
        command=launch,
        url=url,
        advertise=advertise,
        endpoint=endpoint,
        model=model,
        role=role,
        card=card and read_card_file(card),
        taints=taint,
        labels=_pairs("--label", label),
        weight=weight,
        id=id,
        ttl=ttl,
        probe=probe,
        probe_url=probe_url,
        ca_file=ca_file,
        pass_env=pass_env,
        probe_interval=probe_interval,
        hang_timeout=hang_timeout,
        drain_timeout=drain_timeout,
        stop_timeout=stop_timeout,
        group=_given(name=group, rank=rank, size=size, parallel=sizes, launch=launch_number, headless=headless or None),
    )
    if "group" in flags and not config and (group is None or rank is None):
        raise InvalidInput("a group needs --group and --rank, and --size or --parallel")
    return await _run(read_config_file(config, flags) if config else [worker_spec(flags)], health, etcd)


# Or with many engines, the collector would go through them all again and again, and hold up their leases.
_OBJECTS_OF_AN_ENGINE = 100


async def _run(specs: list[WorkerSpec], health: str | None, endpoints: str | None) -> int:
    if files_needed(specs) > file_limit():
        raise_file_limit()
    gc.set_threshold(gc.get_threshold()[0] + _OBJECTS_OF_AN_ENGINE * len(specs))
    engines: list[Listings] = []
    stops = Latest(0)

    def registered(engine: Listings) -> None:
        engines.append(engine)
        stop_gracefully(stops)  # Until there is something to drain, a signal just ends the wait.

    ready = partial(is_ready, engines, len(specs))
    probes = serving_http(health_app(ready), parse_address(health)) if health else nullcontext()
    async with probes, background() as tasks:
        tasks.start_soon(notify_systemd, partial(has_started, engines, len(specs)))
        async with connect(endpoints, cache_dir="") as etcd:
            return await run_sidecar(etcd, specs, stops, registered)


def _given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value not in (None, [], {})}


def _pairs(flag: str, texts: list[str] | None) -> dict[str, str]:
    for text in texts or ():
        if "=" not in text[1:]:
            raise InvalidInput(f"{flag} takes KEY=VALUE, not {text!r}")
    return {key.strip(): value for key, _, value in (text.partition("=") for text in texts or ())}
