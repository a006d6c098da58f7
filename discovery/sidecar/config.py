"""What a user tells the sidecar, by flags or in a file."""

import difflib
import re
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

import msgspec
from msgspec import Meta, Struct

from .._support.files import read_table
from ..errors import InvalidInput
from ..format.cards import ModelCard, Role, RuntimeConfig
from ..format.membership import Membership, Parallel
from ..format.validation import checked_card

MAX_WORKERS = 1000

T = TypeVar("T")
Fields = dict[str, Any]
Seconds = Annotated[float, Meta(gt=0, le=86400)]


class WorkerSpec(Struct, frozen=True, kw_only=True):
    url: str = ""
    """Where the sidecar reaches the engine."""
    advertise: str = ""
    """Where frontends reach it, if that differs."""
    endpoint: str = "default.backend.generate"
    id: str | None = None
    model: str | None = None
    role: Role | None = None
    card: Fields = {}
    """Fields that override what the engine tells."""
    taints: list[str] = []
    labels: dict[str, str] = {}
    group: Membership | None = None
    ttl: Seconds | None = None
    probe: str | None = None
    """`engine`, an HTTP path, `grpc`, `grpc:SERVICE`, `tcp` or `none`."""
    probe_interval: Seconds = 2
    hang_timeout: Seconds = 20
    drain_timeout: Annotated[float, Meta(ge=0, le=86400)] | None = None
    stop_timeout: Seconds = 10
    api_key_env: str = "ROLLBOOK_ENGINE_API_KEY"
    api_key_file: str | None = None
    command: list[str] = []

    def card_from(self, told: Fields) -> ModelCard | None:
        """What the engine told, overridden by what the user gave. None while no name is known."""
        fields = merged(told, self.card)
        # A card has its context length in two places, and readers prefer the runtime config's.
        if "context_length" in self.card and "context_length" in told.get("runtime_config", ()):
            fields = merged(
                merged(fields, {"runtime_config": {"context_length": self.card["context_length"]}}), self.card
            )
        if self.model:
            fields["display_name"] = self.model
        if self.role:
            fields["worker_type"] = self.role
        if "display_name" not in fields:
            return None
        fields.setdefault(
            "needs", {"prefill": [["decode"]], "decode": [["prefill"]]}.get(fields.get("worker_type", ""), [])
        )
        card = _convert(fields, ModelCard)
        if self.taints:
            config = msgspec.structs.replace(card.runtime_config, taints={*card.runtime_config.taints, *self.taints})
            card = msgspec.structs.replace(card, runtime_config=config)
        return checked_card(card)


def merged(base: Fields, overrides: Fields) -> Fields:
    return base | {
        name: merged(base[name], value) if isinstance(value, dict) and isinstance(base.get(name), dict) else value
        for name, value in overrides.items()
    }


def worker_spec(fields: Fields) -> WorkerSpec:
    """Checks everything that can be checked before the engine is there."""
    _refuse_unknown(fields, WorkerSpec)
    _refuse_unknown(group := fields.get("group"), Membership, "group.")
    _refuse_unknown(isinstance(group, dict) and group.get("parallel"), Parallel, "group.parallel.")
    spec = _convert(fields, WorkerSpec)
    spec = msgspec.structs.replace(spec, card=_card_fields(spec.card))
    spec.card_from({"display_name": "any"})
    return spec


def read_card_file(path: Path) -> Fields:
    try:
        fields = _card_fields(read_table(path))
        WorkerSpec(card=fields).card_from({"display_name": "any"})
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from None
    return fields


def read_config_file(path: Path, overrides: Fields | None = None) -> list[WorkerSpec]:
    """One worker's fields; or a list `workers`, for which the other fields are defaults."""
    where = str(path)
    try:
        shared = read_table(path)
        listed = _convert(shared.pop("workers", [{}]), list[Fields])
        if not 1 <= len(listed) <= MAX_WORKERS:
            raise InvalidInput(f"`workers` must list 1 to {MAX_WORKERS} workers")
        if len(listed) > 1 and (single := (overrides or {}).keys() & {"url", "advertise", "id", "command"}):
            raise InvalidInput(f"it lists {len(listed)} workers, so one {min(single)} can't be given for all")
        specs = []
        for number, fields in enumerate(listed, 1):
            where = f"{path}, worker {number}" if len(listed) > 1 else where
            specs.append(worker_spec(merged(merged(shared, fields), overrides or {})))
    except InvalidInput as error:
        raise InvalidInput(f"{where}: {error}") from None
    return specs


def _card_fields(fields: Fields) -> Fields:
    """A card's name is `name` in Python and `display_name` in etcd, and a file may use either."""
    if "name" in fields and "display_name" in fields:
        raise InvalidInput("give `name` or `display_name`, not both")
    fields = {"display_name" if name == "name" else name: value for name, value in fields.items()}
    _refuse_unknown(fields, ModelCard)
    _refuse_unknown(fields.get("runtime_config"), RuntimeConfig, "runtime_config.")
    return fields


def _refuse_unknown(fields: object, record: type[Struct], path: str = "") -> None:
    """Stored records may have fields that we don't know, but in a user's file they are typing errors."""
    known = [field.encode_name for field in msgspec.structs.fields(record)]
    for name in fields if isinstance(fields, dict) else ():
        if name not in known:
            if record is ModelCard and name in RuntimeConfig.__struct_fields__:
                raise InvalidInput(f"the field {name!r} belongs under runtime_config")
            if record is ModelCard and name in WorkerSpec.__struct_fields__:
                raise InvalidInput(f"{name!r} is not a card's field; it is a flag, or belongs outside `card`")
            if record is WorkerSpec and name in Membership.__struct_fields__[1:]:
                raise InvalidInput(f"the field {name!r} belongs under group")
            hint = "".join(f"; did you mean {near!r}?" for near in difflib.get_close_matches(str(name), known, 1))
            raise InvalidInput(f"unknown field {path + str(name)!r}{hint}")


def _convert(value: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        message = str(error).replace("$.", "")
        if re.match(r"Expected `str[^`]*`, got `(int|float|bool)`", message):
            message += "; put it in quotes"
        elif re.match(r"Invalid enum value .*`(role|worker_type)`", message):
            message += f"; the roles are {', '.join(get_args(Role))}"
        raise InvalidInput(message) from None
