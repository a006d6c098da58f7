"""What a user tells the sidecar about one engine, and the rules that this must meet."""

import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any, TypeVar, get_args
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta, Struct

from .._support.addresses import check_host
from .._support.mistakes import Mistake, refuse
from ..errors import InvalidInput
from ..format.cards import ModelCard, Role
from ..format.keys import parse_endpoint
from ..format.membership import Membership
from ..format.records import checked_weight
from ..format.taints import checked_taints, topology_taints
from ..format.validation import checked_card, checked_url, worker_id
from ..registrar.registration import first_desired

DRAIN_TIMEOUT = 30.0

T = TypeVar("T")
Fields = dict[str, Any]
Seconds = Annotated[float, Meta(gt=0, le=86400)]


def _about(description: str) -> Meta:
    """Editors show it, by way of `rollbook schema`."""
    return Meta(description=description)


class WorkerSpec(Struct, frozen=True, kw_only=True):
    """One engine's settings. Those from `worker_spec` and `read_config_file` have been checked."""

    url: Annotated[str, _about("Where the sidecar reaches the engine.")] = ""
    advertise: Annotated[str, _about("Where frontends reach it, if that differs.")] = ""
    endpoint: Annotated[str, _about("NAMESPACE.COMPONENT.ENDPOINT")] = "default.backend.generate"
    id: Annotated[str | None, _about("Hex digits. By default it follows from the endpoint and the URL.")] = None
    model: Annotated[str | None, _about("The model's name, in place of the engine's.")] = None
    role: Role | None = None
    card: Fields = {}
    taints: list[str] = []
    labels: dict[str, str] = {}
    weight: Annotated[float, _about("Its traffic beside other workers, from 0.001 to 1000.")] = 1
    group: Membership | None = None
    ttl: Annotated[Seconds | None, _about("Seconds that the worker stays listed after its host is lost.")] = None
    probe: Annotated[str | None, _about("engine, an HTTP path, grpc, grpc:SERVICE, tcp or none.")] = None
    probe_url: Annotated[str, _about("Where its health and metrics are, if not at `url`.")] = ""
    probe_interval: Annotated[Seconds, _about("Seconds between two probes.")] = 2
    hang_timeout: Annotated[Seconds, _about("Seconds within which a hung engine is unhealthy.")] = 20
    drain_timeout: Annotated[
        Annotated[float, Meta(ge=0, le=86400)] | None, _about("Seconds that requests get to finish; 30 by default.")
    ] = None
    stop_timeout: Annotated[Seconds, _about("Seconds between SIGTERM and SIGKILL to a launched engine.")] = 10
    api_key_env: Annotated[str, _about("The variable that holds the engine's API key.")] = "ROLLBOOK_ENGINE_API_KEY"
    api_key_file: Annotated[str | None, _about("The file that holds the engine's API key.")] = None
    ca_file: Annotated[str | None, _about("The PEM certificates that the engine's is checked against.")] = None
    pass_env: Annotated[list[str], _about("Variables with rollbook's secrets that the engine needs too.")] = []
    command: Annotated[list[str], _about("The engine to launch, and its arguments.")] = []

    @property
    def probe_kind(self) -> str:
        return self.probe or ("none" if not self.url else "tcp" if self.url.startswith("tcp://") else "engine")

    @property
    def patience(self) -> float:
        """How long one answer may take: the hang timeout, less the time in which a hang can go unasked."""
        return self.hang_timeout - min(2 * self.probe_interval, self.hang_timeout / 4)

    @property
    def finishing_time(self) -> float:
        return DRAIN_TIMEOUT if self.drain_timeout is None else self.drain_timeout

    @property
    def given_name(self) -> str | None:
        """The model's name, if the user gave one."""
        return self.model or self.card.get("display_name")

    @property
    def topology(self) -> dict[str, str]:
        domains: dict[str, str] = self.card.get("runtime_config", {}).get("topology_domains", {})
        return domains

    @property
    def early_taints(self) -> set[str]:
        """Those that are known before the engine has told its card."""
        return {*self.taints, *self.card.get("runtime_config", {}).get("taints", ())}

    @property
    def headless(self) -> bool:
        return bool(self.group and self.group.headless)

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
        if not fields.get("display_name") and "display_name" not in self.card:
            return None
        fields.setdefault(
            "needs", {"prefill": [["decode"]], "decode": [["prefill"]]}.get(fields.get("worker_type", ""), [])
        )
        card = convert(fields, ModelCard)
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
    """From flags. Checks everything that can be checked before etcd and the engine are there."""
    spec = convert(fields, WorkerSpec)
    refuse(Mistake((), message) for _, message in broken_rules(spec))
    return spec


def broken_rules(spec: WorkerSpec) -> list[Mistake]:
    """Its mistakes beyond those of type."""
    found = []
    for field, check in _rules(spec):
        try:
            check()
        except InvalidInput as error:
            found.append(Mistake((field,), str(error)))
    if not found:
        try:
            card = spec.card_from({"display_name": "any"})
            first_desired(spec.endpoint, card, "http://any", {"labels": spec.labels, "group": spec.group})
        except InvalidInput as error:
            found.append(Mistake((), str(error)))
    return found


def _rules(spec: WorkerSpec) -> Iterator[tuple[str, Callable[[], object]]]:
    yield "url", lambda: _check_url(spec.url, needed=not spec.headless, may_be_unspecified=True)
    yield "advertise", lambda: _check_url(spec.advertise)
    yield "probe_url", lambda: _check_url(spec.probe_url, may_be_unspecified=True)
    yield "endpoint", lambda: parse_endpoint(spec.endpoint)
    yield "id", lambda: worker_id(spec.id)
    yield "card", lambda: WorkerSpec(card=spec.card).card_from({"display_name": "any"})
    yield "weight", lambda: checked_weight(spec.weight)
    yield "taints", lambda: checked_taints(spec.taints, topology_taints(spec.topology))
    yield "probe", lambda: _check_probe(spec)


def _check_url(url: str, *, needed: bool = False, may_be_unspecified: bool = False) -> None:
    if url:
        check_host(urlsplit(checked_url(url, may_be_unspecified)).hostname or "")
    elif needed:
        raise InvalidInput("give the engine's address with --url")


def _check_probe(spec: WorkerSpec) -> None:
    kind = spec.probe_kind
    over_http = kind == "engine" or kind.startswith("/")
    if not over_http and kind.partition(":")[0] != "grpc" and kind not in ("tcp", "none"):
        raise InvalidInput(
            f"the probe {kind!r} is not engine, an HTTP path such as /health, grpc[:SERVICE], tcp or none"
        )
    if (over_http and (spec.probe_url or spec.url).startswith("tcp://")) or (
        kind != "none" and spec.headless and not spec.url
    ):
        raise InvalidInput(f"the probe {kind!r} needs {'an HTTP' if over_http else 'a'} URL")
    if not over_http and spec.url and not spec.given_name and not spec.headless:
        raise InvalidInput(f"the probe {kind!r} can't learn the model's name; give --model or --card")


def convert(value: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        message = str(error).replace("$.", "")
        if re.match(r"Expected `str[^`]*`, got `(int|float|bool)`", message):
            message += "; put it in quotes"
        elif re.match(r"Invalid enum value .*`(role|worker_type)`", message):
            message += f"; the roles are {', '.join(get_args(Role))}"
        raise InvalidInput(message) from None
