"""Entries and selectors, to protobuf messages and back."""

import re
from collections.abc import Mapping
from typing import Any, cast

import msgspec
from google.protobuf.message import Message
from msgspec.structs import asdict

from rollbook.discovery.errors import InvalidInput
from rollbook.discovery.format.cards import DisaggregatedEndpoint, Role
from rollbook.discovery.format.frontends import MAX_NAME, Frontend, bounded
from rollbook.discovery.format.keys import format_scope, parse_scope
from rollbook.discovery.format.manifests import Split
from rollbook.discovery.format.membership import Membership, Parallel
from rollbook.discovery.format.records import FORMAT, Hold, LastWords, Lifecycle, Mark
from rollbook.discovery.format.stored_card import read_card

from ..fleet.entries import Capacity, Exclusion, ExclusionState, Failure, Group, Manifest, Worker, worker_fields
from ..fleet.selector import Selector
from ..fleet.snapshot import Status
from . import discovery_pb2 as pb


def status_message(status: Status) -> pb.Status:
    return pb.LIVE if status == "live" else pb.STALE


def selector_message(where: Selector) -> pb.Selector:
    return pb.Selector(
        model=where.model,
        role=where.role,
        weight_version=where.weight_version,
        labels=where.labels,
        topology=where.topology,
        taints=where.taints,
        avoid=where.avoid,
    )


def read_selector(message: pb.Selector) -> Selector:
    return Selector(
        model=message.model or None,
        role=cast(Role, message.role) or None,
        weight_version=message.weight_version or None,
        labels=message.labels,
        topology=message.topology,
        taints=set(message.taints),
        avoid=set(message.avoid),
    )


def report_message(me: Frontend, closed: bool) -> pb.Report:
    shared = {name: getattr(me, name) for name in ("id", "name", "host", "scope", "applied")}
    return pb.Report(**shared, using=sorted(me.using), closed=closed, is_pool=me.kind == "pool")


def read_report(report: pb.Report, peer: str) -> Frontend:
    if not re.fullmatch(r"[\w-]{1,64}", report.id, re.ASCII):
        raise InvalidInput("a report's id must be 1 to 64 letters, digits, - and _")
    if max(len(report.name), len(report.host)) > MAX_NAME:
        raise InvalidInput(f"a report's name and host may have up to {MAX_NAME} characters")
    return Frontend(
        id=report.id,
        kind="pool" if report.is_pool else "router",
        host=report.host or peer,
        name=report.name,
        scope=format_scope(parse_scope(report.scope)),
        applied=report.applied,
        using=bounded(report.using),
    )


def worker_message(worker: Worker) -> pb.Worker:
    config = worker.runtime_config
    bootstrap = config.disaggregated_endpoint or DisaggregatedEndpoint()
    return pb.Worker(
        **worker_fields(worker),
        runtime_config=pb.RuntimeConfig(
            total_kv_blocks=config.total_kv_blocks,
            max_num_seqs=config.max_num_seqs,
            max_num_batched_tokens=config.max_num_batched_tokens,
            context_length=worker.context_length,
            data_parallel_start_rank=config.data_parallel_start_rank,
            data_parallel_size=config.data_parallel_size,
            topology_domains=config.topology_domains,
            bootstrap_host=bootstrap.bootstrap_host,
            bootstrap_port=bootstrap.bootstrap_port,
        ),
        card_json=worker.stored_card.json.decode(errors="replace"),
        lifecycle=_own_fields(worker.lifecycle),
        mark=_own_fields(worker.mark),
    )


def read_worker(message: pb.Worker) -> Worker:
    card = read_card(message.card_json.encode())
    taints = frozenset(message.taints)
    return Worker(
        message.name,
        message.url,
        card.taints if taints == card.taints else taints,
        frozenset(message.adapters),
        card,
        _read_lifecycle(message),
        _read_mark(message),
        message.unconfirmed,
    )


def exclusion_message(exclusion: Exclusion) -> pb.Exclusion:
    return pb.Exclusion(
        name=exclusion.name,
        state=exclusion.state,
        reason=exclusion.reason,
        url=exclusion.url,
        worker=worker_message(exclusion.worker) if exclusion.worker else None,
        lifecycle=_own_fields(exclusion.lifecycle),
        mark=_own_fields(exclusion.mark),
        unconfirmed=exclusion.unconfirmed,
        owner=exclusion.owner,
        exposed=exclusion.exposed,
        last_words=msgspec.to_builtins(exclusion.last_words),
    )


def read_exclusion(message: pb.Exclusion) -> Exclusion:
    return Exclusion(
        message.name,
        cast(ExclusionState, message.state),
        message.reason,
        message.url,
        read_worker(message.worker) if message.HasField("worker") else None,
        _read_lifecycle(message),
        _read_mark(message),
        message.unconfirmed,
        message.owner,
        message.exposed,
        _read_last_words(message.last_words) if message.HasField("last_words") else None,
    )


def group_message(group: Group) -> pb.Group:
    fields: dict[str, Any] = asdict(group) | {"capacity": asdict(group.capacity)}
    return pb.Group(**fields, ready=group.ready)


def read_group(message: pb.Group) -> Group:
    capacity = Capacity(message.capacity.max_num_seqs, message.capacity.total_kv_blocks)
    return Group(
        message.name,
        message.size,
        message.launch,
        tuple(message.members),
        message.ready_members,
        message.lacks,
        capacity,
        cast(Failure, message.failure),
        message.incarnation,
    )


def manifest_message(manifest: Manifest) -> pb.Manifest:
    return pb.Manifest(**msgspec.to_builtins(manifest))


def read_manifest(message: pb.Manifest) -> Manifest:
    splits = tuple(Split(tuple(each.where), each.percent) for each in message.splits)
    return Manifest(message.name, message.namespace, message.model, message.min_ready, splits, message.unconfirmed)


def _own_fields(record: Lifecycle | Mark | None) -> dict[str, Any] | None:
    """Our own records and their messages have the same fields."""
    if record is None:
        return None
    fields: dict[str, Any] = msgspec.to_builtins(record, order="deterministic")
    del fields["format"]
    if "holds" in fields:  # protobuf 5 takes no dict for a map's value.
        fields["holds"] = {name: pb.Hold(**hold) for name, hold in fields["holds"].items()}
    return fields


def fields_of(message: Message, record: type[msgspec.Struct], **kinds: Any) -> dict[str, Any]:
    """The fields that are set, less any that a newer server knows and the record doesn't."""
    return {
        field.name: kinds[field.name](value) if field.name in kinds else value
        for field, value in message.ListFields()
        if field.name in record.__struct_fields__
    }


def _read_lifecycle(owner: pb.Worker | pb.Exclusion) -> Lifecycle | None:
    if not owner.HasField("lifecycle"):
        return None
    kinds = {"taints": frozenset, "labels": dict, "topology": dict, "caveats": tuple}
    fields = fields_of(owner.lifecycle, Lifecycle, **kinds, group=_read_membership, last_words=_read_last_words)
    return Lifecycle(format=FORMAT, **fields)


def _read_last_words(message: pb.LastWords) -> LastWords:
    return LastWords(**fields_of(message, LastWords))


def _read_membership(message: pb.Membership) -> Membership:
    fields = fields_of(message, Membership, contact=dict, parallel=lambda p: Parallel(**fields_of(p, Parallel)))
    fields["rank"] = message.rank
    return Membership(**fields)


def _read_mark(owner: pb.Worker | pb.Exclusion) -> Mark | None:
    if not owner.HasField("mark"):
        return None
    return Mark(format=FORMAT, **fields_of(owner.mark, Mark, taints=frozenset, own_taints=frozenset, holds=_read_holds))


def _read_holds(messages: Mapping[str, pb.Hold]) -> dict[str, Hold]:
    return {name: Hold(**fields_of(each, Hold)) for name, each in messages.items()}
