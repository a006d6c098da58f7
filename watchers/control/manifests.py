"""Declaring a namespace's models."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from msgspec import Meta, Struct

from rollbook.discovery._support.files import read_table
from rollbook.discovery._support.mistakes import Mistake, refuse
from rollbook.discovery._support.telemetry import tracer
from rollbook.discovery.errors import InvalidInput
from rollbook.discovery.etcd import Etcd, Link, ops
from rollbook.discovery.etcd.ops import Span
from rollbook.discovery.format.keys import Keyspace, check_model_name, check_namespace
from rollbook.discovery.format.manifests import Declaration, MinReady, Splits
from rollbook.discovery.format.records import FORMAT, rewritten
from rollbook.discovery.registrar.worker_keys import keyspace

from ..fleet.entries import Exclusion, Manifest
from ..join.manifest_rule import check_conditions, check_total, judge_manifest
from .target import require

if TYPE_CHECKING:
    from rollbook.discovery._support.schemas import Schema

MAX_MODELS = 5000


class DeclaredModel(Struct, frozen=True):
    name: str
    min_ready: MinReady = 1
    splits: Splits = ()


class ManifestFile(Struct, frozen=True):
    namespace: str
    models: Annotated[tuple[DeclaredModel, ...], Meta(max_length=MAX_MODELS)]


class Difference(NamedTuple):
    """One model, as it was stored and as it is declared. None where it isn't."""

    model: str
    before: Manifest | Exclusion | None
    after: Manifest | None


def _schema() -> "Schema[ManifestFile]":
    from rollbook.discovery._support.schemas import Schema

    return Schema(ManifestFile)


def manifest_schema() -> dict[str, Any]:
    return _schema().json_schema()


def read_manifest_file(path: Path) -> ManifestFile:
    declared = _schema().read(read_table(path), path)
    refuse(_broken_rules(declared), path)
    return declared


def _broken_rules(declared: ManifestFile) -> Iterator[Mistake]:
    checks: list[tuple[tuple[str | int, ...], Any, Any]] = [(("namespace",), check_namespace, declared.namespace)]
    first: dict[str, int] = {}
    for number, model in enumerate(declared.models):
        if first.setdefault(model.name, number) != number:
            yield Mistake(("models", number, "name"), f"{model.name[:100]!r} is declared twice")
        checks.append((("models", number, "name"), check_model_name, model.name))
        checks.append((("models", number, "splits"), check_total, model.splits))
        checks += (
            (("models", number, "splits", at, "where"), check_conditions, split.where)
            for at, split in enumerate(model.splits)
        )
    for place, check, value in checks:
        try:
            check(value)
        except InvalidInput as error:
            yield Mistake(place, str(error))


def as_document(namespace: str, manifests: Sequence[Manifest]) -> dict[str, Any]:
    """What a file that declares these would hold."""
    models = []
    for each in sorted(manifests, key=lambda each: each.model):
        splits = [{"where": list(split.where), "percent": split.percent} for split in each.splits]
        models.append({"name": each.model, "min_ready": each.min_ready} | ({"splits": splits} if splits else {}))
    return {"namespace": namespace, "models": models}


async def apply(etcd: Etcd, declared: ManifestFile, *, prune: bool = False, dry_run: bool = False) -> list[Difference]:
    """Store the declarations at one revision, and tell of every model of the namespace that is or was declared.

    With `prune`, those that the file doesn't name are removed. Otherwise they stay as they are.
    """
    require(bool, "True or False", prune=prune, dry_run=dry_run)
    keys = keyspace(etcd)
    span = Span(*keys.manifests(declared.namespace))
    sent: list[Difference] = []

    async def attempt(link: Link) -> list[Difference]:
        nonlocal sent
        while True:
            listed = await link.range(span)
            stored = {kv.key: kv.value for kv in listed.kvs}
            wanted = _records(keys, declared, stored)
            wanted = wanted if prune else stored | wanted
            differences = _differences(keys, stored, wanted)
            writes = [ops.put(key, value) for key, value in wanted.items() if value != stored.get(key)]
            writes += (ops.delete(Span(key)) for key in stored.keys() - wanted.keys())
            if writes and not writes[0].put.key:  # Only a put shows in the guard of another `apply`, or of a cordon.
                writes += [ops.put(key, value) for key, value in wanted.items()][:1]
            if dry_run or not writes:
                return sent or differences  # A write whose reply was lost may have done it.
            if (size := sum(each.ByteSize() + 8 for each in writes)) > ops.MAX_BATCH_BYTES:
                raise InvalidInput(
                    f"the changes take {size:,} bytes, and etcd takes {ops.MAX_BATCH_BYTES:,} at once;"
                    " apply the models in several files, without --prune"
                )
            sent = differences
            if (await link.txn(ops.nested(writes), [ops.none_newer(span, listed.header.revision)])).succeeded:
                return differences
            sent = []

    with tracer.start_as_current_span("rollbook.apply", attributes={"dry_run": dry_run}):
        return await etcd.attempt(attempt)


def _records(keys: Keyspace, declared: ManifestFile, stored: dict[bytes, bytes]) -> dict[bytes, bytes]:
    records = {}
    for model in declared.models:
        key = keys.manifest_key(declared.namespace, model.name)
        declaration = Declaration(format=FORMAT, min_ready=model.min_ready, splits=model.splits)
        records[key] = rewritten(stored.get(key, b""), declaration)
    return records


def _differences(keys: Keyspace, stored: dict[bytes, bytes], wanted: dict[bytes, bytes]) -> list[Difference]:
    differences = []
    for key in sorted(stored.keys() | wanted.keys()):
        name = keys.printable(key)
        namespace, model = keys.parse_manifest(key) or ("", name)
        before, after = (
            judge_manifest(name, namespace, model, each[key]) if key in each else None for each in (stored, wanted)
        )
        if not isinstance(after, Exclusion):
            differences.append(Difference(model, before, after))
    return differences
