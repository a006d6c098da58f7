"""`explain`."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

from typer import Argument

from rollbook.discovery import RollbookError, UnknownWorker
from rollbook.discovery.etcd import Settings
from rollbook.watchers import Snapshot, Worker, connect_relay
from rollbook.watchers.control.excerpt import Excerpt
from rollbook.watchers.fleet.entries import (
    Capacity,
    Verdict,
    address_of,
    as_worker,
    group_of,
    last_words_of,
    since,
    state_of,
)
from rollbook.watchers.fleet.lookup import WorkerPattern, bad_records, find_all, scope_of
from rollbook.watchers.monitoring.events import ENDS, Event, EventQuery
from rollbook.watchers.monitoring.remote import read_events
from rollbook.watchers.outputs.snapshot_json import explanation_document
from rollbook.watchers.sources.relay import relay_addresses

from ..options import WORKER_HELP, EtcdOption, JsonOption, RelayOption, as_registered, is_relayed
from ..output import age, date, print_json, print_table, say
from ..runner import command
from ..tables import capacity, hold_lines, overwritten, standing
from ..watching import read_part

_ASK = "if it has left, `rollbook events --worker` tells how"


@command()
async def explain(
    worker: Annotated[str, Argument(metavar="WORKER", help=WORKER_HELP)],
    json: JsonOption = False,
    etcd: EtcdOption = None,
    relay: RelayOption = None,
) -> None:
    """Show whether a worker is routable, why not, and all that is known of it. --json adds its whole card.

    A URL at which several workers are shows each of them; with --json, one to a line.
    """

    async def add_both(excerpt: Excerpt) -> None:
        for text in {worker, stored}:
            await excerpt.add_named(text)

    servers = relay_addresses(relay) if is_relayed(etcd, relay) else Settings.resolve(etcd).addresses
    stored = await as_registered(worker, servers)
    snapshot = await read_part(etcd, relay, scope_of(worker), add_both)
    try:
        found = find_all(snapshot, worker)
    except UnknownWorker:
        worker = stored
        try:
            found = find_all(snapshot, worker)
        except UnknownWorker as error:
            if any(WorkerPattern(worker).fits(each.name, address_of(each)) for each in snapshot.verdicts()):
                raise  # It is ambiguous.
            raise UnknownWorker(
                f"{error}; {await _end_of(worker, relay) if is_relayed(etcd, relay) else _ASK}"
            ) from None
    for number, verdict in enumerate(found):
        if json:
            print_json(explanation_document(snapshot, verdict))
            continue
        if number:
            say()
        _tell(snapshot, verdict)


async def _end_of(worker: str, relay: str | None) -> str:
    """A worker that was lost or has stopped leaves nothing in etcd, and only a server's log tells of it."""
    ends: list[Event] = []
    with suppress(RollbookError):  # Release 0.1.0 keeps no log.
        async with connect_relay(relay) as source:
            async for batch in read_events(source, EventQuery(worker=worker)):
                ends += (each for each in batch if each.kind in ENDS)
    if not ends:
        return "the server's log tells of none that has left"
    end = ends[-1]
    return f"{end.worker}{end.model and f' of {end.model}'} went at {date(end.time)}: {end.message}"


def _tell(snapshot: Snapshot, verdict: Verdict) -> None:
    say(f"{verdict.name} is " + ("routable" if isinstance(verdict, Worker) else f"not routable: {verdict.reason}"))
    say()
    print_table((), (row for row in _facts(snapshot, verdict) if row[1]))


def _facts(snapshot: Snapshot, verdict: Verdict) -> Iterator[tuple[str, object]]:
    lifecycle, mark, lasted = verdict.lifecycle, verdict.mark, age(since(verdict))
    yield "state", state_of(verdict) + (lasted and f", for {lasted}") + ", unconfirmed" * verdict.unconfirmed
    yield "since", date(when) if (when := since(verdict)) else ""
    yield "url", address_of(verdict)
    if words := last_words_of(verdict):
        yield "last words", f"{words}, at {date(words.time)}"
        if words.model and not as_worker(verdict):
            yield from (("model", words.model), ("role", words.role))
    if worker := as_worker(verdict):
        config = worker.runtime_config
        yield "model", worker.model
        yield "aliases", ", ".join(worker.aliases)
        yield "type", worker.card.model_type
        yield "role", worker.role
        yield "weight version", worker.weight_version
        yield "weight", f"{worker.weight:g}" + (", set by an operator" if mark and mark.weight else "")
        yield "taints", ", ".join(sorted(worker.taints))
        yield "adapters", ", ".join(sorted(worker.adapters))
        yield "context length", worker.context_length
        yield "capacity", capacity(Capacity.of(worker))
        yield "data parallel", f"{config.data_parallel_size} from rank {config.data_parallel_start_rank}"
    if lifecycle:
        yield "labels", ", ".join(f"{key}={value}" for key, value in sorted(lifecycle.labels.items()))
        yield "incarnation", lifecycle.incarnation
        yield "in flight", "" if lifecycle.in_flight is None else str(lifecycle.in_flight)
        for caveat in lifecycle.caveats:
            yield "can't see", caveat
        if lifecycle.group and (group := group_of(snapshot.groups, verdict)):
            whole = f"has {group.lacks}" if group.lacks else "is ready"
            yield "group", f"rank {lifecycle.group.rank} of {group.name}, which {whole}"
            yield "group capacity", capacity(group.capacity)
    if mark:
        yield from (("hold", line) for line in hold_lines(mark))
        yield "operator's taints", ", ".join(sorted(mark.taints)) + overwritten(verdict)
    for each in bad_records(snapshot, verdict.name):
        yield "bad record", f"{each.name}: {each.reason}"
    yield "as of", standing(snapshot)
