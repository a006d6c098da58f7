"""The two requests that pick a prefill worker and a decode worker that can reach each other."""

from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import structs

from ...fleet.entries import Worker
from ...fleet.kv_transfer import Reach
from ...fleet.selector import Selector
from .picker import Picker
from .request import Request


def prefill_request(request: Request, picker: Picker[Any]) -> Request:
    where = replace(request.where, role="prefill")
    return structs.replace(request, where=where, accepts=_HasPartner(picker, request.where))


def decode_request(request: Request, prefill: Worker, timeout: float | None) -> Request:
    """A key holds here too. A prefix is cached where it was prefilled, so affinity doesn't."""
    reach = Reach.of(prefill)
    where = _partners(request.where, reach)
    return structs.replace(request, where=where, affinity=None, timeout=timeout, accepts=_IsPartner(reach))


def _partners(where: Selector, reach: Reach) -> Selector:
    required = reach.own_domain if reach.preference is None else {}
    topology, prefer = {**where.topology, **required}, {**where.prefer, **reach.preferred_taints}
    return replace(where, role="decode", topology=topology, prefer=prefer)


# These are values and not closures, so that equal requests wait in one line.


@dataclass(frozen=True)
class _IsPartner:
    reach: Reach

    def __call__(self, decode: Worker) -> bool:
        return self.reach.meets(Reach.of(decode))


@dataclass(frozen=True)
class _HasPartner:
    picker: Picker[Any]
    where: Selector
    _selectors: dict[Reach, Selector] = field(default_factory=dict, compare=False)

    def __call__(self, prefill: Worker) -> bool:
        if (reach := Reach.of(prefill)) not in self._selectors:
            self._selectors[reach] = _partners(self.where, reach)
        decodes = self.picker.balancer(self._selectors[reach]) or ()
        usable = (each for each in decodes if not (each.is_full or self.picker.is_skipped(each)))
        return any(reach.meets(Reach.of(each.worker)) for each in usable)
