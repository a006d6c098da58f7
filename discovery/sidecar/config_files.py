"""Config files and card files: reading them, and their JSON Schemas."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta, Struct, field

from .._support.files import read_table
from .._support.mistakes import MOST_MISTAKES, Mistake, Place, refuse
from ..errors import InvalidInput
from ..format.cards import Asset, DisaggregatedEndpoint, KvStateEndpoint, Lora, ModelCard, RuntimeConfig
from ..format.membership import Membership
from .config import Fields, WorkerSpec, broken_rules, convert, merged

if TYPE_CHECKING:
    from .._support.schemas import Schema

MAX_WORKERS = 1000


class _Card(ModelCard, frozen=True, kw_only=True):
    """A card's name is `name` in Python and `display_name` in etcd. A file may use either, or leave it out."""

    name: str = field(default="", name="display_name")
    short_name: str = field(default="", name="name")


class _Worker(WorkerSpec, frozen=True, kw_only=True):
    card: Annotated[_Card, Meta(description="Fields that override what the engine tells.")] = _Card()  # type: ignore[assignment]


class _Config(_Worker, frozen=True, kw_only=True):
    workers: Annotated[
        list[_Worker],
        Meta(min_length=1, max_length=MAX_WORKERS, description="Several workers. The other fields are their defaults."),
    ] = field(default_factory=list)


def read_card_file(path: Path) -> Fields:
    fields = read_table(path)
    mistakes = list(_schema(_Card).mistakes(fields))
    try:
        fields = _with_stored_name(_without(fields, mistakes))
        WorkerSpec(card=fields).card_from({"display_name": "any"})
    except InvalidInput as error:
        mistakes.append(Mistake((), str(error)))
    refuse(mistakes, path)
    return fields


def read_config_file(path: Path, flags: Fields | None = None) -> list[WorkerSpec]:
    """One worker's fields; or a list `workers`, for which the other fields are defaults. Flags override both."""
    shared, flags = read_table(path), flags or {}
    has_list, listed = "workers" in shared, shared.pop("workers", [{}])
    mistakes: list[Mistake] = []
    if not isinstance(listed, list) or not 1 <= len(listed) <= MAX_WORKERS:
        mistakes, listed = [Mistake(("workers",), f"it should list 1 to {MAX_WORKERS} workers")], []
    if len(listed) > 1 and (single := flags.keys() & {"url", "advertise", "probe_url", "id", "command"}):
        refuse([Mistake((), f"it lists {len(listed)} workers, so one {min(single)} can't be given for all")], path)

    specs: dict[object, WorkerSpec] = {}
    for number, own in enumerate(listed):
        entry: Place = ("workers", number) if has_list else ()
        if not isinstance(own, dict):
            mistakes.append(Mistake(entry, "it should be a table of fields"))
            continue
        spec, found = _checked(merged(merged(shared, own), flags))
        mistakes += (Mistake(_origin(place, entry, own, shared, flags), message) for place, message in found)
        if spec and specs.setdefault(_identity(spec), spec) is not spec:
            mistakes.append(Mistake(entry, "two workers have the same endpoint and the same URL or id"))
        if len(set(mistakes)) > MOST_MISTAKES:
            break
    refuse(mistakes, path)
    return list(specs.values())


def config_schema() -> dict[str, Any]:
    return _for_editors(_Config)


def card_schema() -> dict[str, Any]:
    return _for_editors(_Card)


def _for_editors(record: type[Struct]) -> dict[str, Any]:
    schema = _schema(record).json_schema()
    for part in schema["$defs"].values():
        part.pop("required", None)  # A table may be completed by a worker's entry, a flag or the engine.
    return schema


@cache
def _schema(record: type[Struct]) -> "Schema[Any]":
    from .._support.schemas import Schema

    # Files in use may have unknown fields in these.
    return Schema(record, lenient=(Asset, DisaggregatedEndpoint, KvStateEndpoint, Lora), advice=_advice(record))


def _advice(record: type[Struct]) -> Callable[[Place], str | None]:
    card = () if record is _Card else ("card",)

    def advise(place: Place) -> str | None:
        table, name = place[:-1], place[-1]
        if table == card and name in RuntimeConfig.__struct_fields__:
            return "it belongs under runtime_config"
        if table == card and name in WorkerSpec.__struct_fields__:
            return "it is not a card's field; it is a flag, or belongs outside `card`"
        return "it belongs under group" if card and not table and name in Membership.__struct_fields__[1:] else None

    return advise


def _checked(fields: Fields) -> tuple[WorkerSpec | None, list[Mistake]]:
    """The fields of the right type are held to the rules too, so that one run shows everything."""
    mistakes = list(_schema(_Worker).mistakes(fields))
    sound = _without(fields, mistakes)
    for name, check in ("card", _with_stored_name), ("group", lambda group: convert(group, Membership | None)):  # type: ignore[arg-type]
        try:
            if name in sound:
                sound[name] = check(sound[name])
        except InvalidInput as error:
            mistakes.append(Mistake((name,), str(error)))
            del sound[name]
    spec = convert(sound, WorkerSpec)
    # With a field set aside, what seems to be missing may not be.
    doubtful = {("url",), ("probe",)} if mistakes else set()
    mistakes += (each for each in broken_rules(spec) if each.place not in doubtful or each.place[0] in sound)
    return None if mistakes else spec, mistakes


def _identity(spec: WorkerSpec) -> object:
    return spec.endpoint, spec.id or spec.advertise or spec.url, spec.group


def _without(fields: Fields, mistakes: list[Mistake]) -> Fields:
    faulty = {mistake.place[0] for mistake in mistakes}
    return {name: value for name, value in fields.items() if isinstance(name, str) and name not in faulty}


def _with_stored_name(card: Fields) -> Fields:
    if "name" in card and "display_name" in card:
        raise InvalidInput("give `name` or `display_name`, not both")
    return {"display_name" if name == "name" else name: value for name, value in card.items()}


def _origin(place: Place, entry: Place, own: Fields, shared: Fields, flags: Fields) -> Place:
    """Where the user wrote the value that is at this place in a worker's merged fields."""
    if _holds(flags, place):
        return ("the command line's " + str(place[0]), *place[1:])
    return place if _holds(shared, place) and not _holds(own, place) else (*entry, *place)


def _holds(fields: Any, place: Place) -> bool:
    for step in place:
        if not isinstance(fields, dict):
            return True
        if step not in fields:
            return False
        fields = fields[step]
    return bool(place)
