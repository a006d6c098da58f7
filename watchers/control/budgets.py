"""Whether a budget allows workers to leave."""

from collections.abc import Collection, Mapping

from rollbook.discovery._support.prose import first_few
from rollbook.discovery.errors import RollbookError
from rollbook.discovery.format.cards import Role
from rollbook.discovery.format.holds import holds_of
from rollbook.discovery.format.keys import manifest_name
from rollbook.discovery.format.records import Hold

from ..fleet.declared import by_model
from ..fleet.entries import group_name_of, unit_of, units_by_role
from ..fleet.selector import Selector
from ..fleet.snapshot import Snapshot


class WouldEmpty(RollbookError):
    """The change would take a role of a model below its `min_ready`, or below one where none is declared."""


class Budgets:
    """Those of one snapshot. A group counts as one, and leaves with any of its members.

    What is not routable now costs nothing. More workers in the snapshot never turn a yes into a no.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._units = {
            (namespace, model, role): units
            for (namespace, model), workers in by_model(snapshot, snapshot.workers.values()).items()
            for role, units in units_by_role(workers).items()
        }
        self._duties: dict[str, list[tuple[str, str, Role]]] = {}
        for duty, units in self._units.items():
            for unit in units:
                self._duties.setdefault(unit, []).append(duty)

    def check(self, leaving: Collection[str]) -> None:
        snapshot, lost = self._snapshot, set(leaving)
        for name in leaving:
            group = snapshot.groups.get(group_name_of(snapshot.get(name)))
            if group and group.name not in lost and name in group.members:
                lost.add(group.name)
        duties = sorted({duty for unit in lost for duty in self._duties.get(unit, ())})
        if refusals := [text for duty in duties if (text := _refusal(snapshot, *duty, self._units[duty], lost))]:
            raise WouldEmpty(f"this leaves {first_few(refusals, separator='; and ')}")


def describe_holds(holds: Mapping[str, Hold]) -> str:
    return " and ".join(
        f"{hold.by or 'an operator'} (hold {name}{hold.reason and ': '}{hold.reason[:200]})"
        for name, hold in sorted(holds.items())
    )


def _refusal(snapshot: Snapshot, namespace: str, model: str, role: Role, units: set[str], lost: set[str]) -> str:
    if unread := snapshot.excluded.get(manifest_name(namespace, model)):
        return f"{model!r} in {namespace} with a minimum that is unknown, since {unread.reason}"
    manifest = snapshot.manifest(namespace, model)
    if len(units) - len(units & lost) >= (minimum := manifest.min_ready if manifest else 1):
        return ""
    count = f"only {first_few(sorted(left))}" if (left := units - lost) else "no worker"
    refusal = f"{count} for {model!r} in {namespace} ({role}), which must keep {minimum}"
    wanted = Selector(model=model, role=role)
    idle = (each.worker for each in snapshot.excluded.values() if each.worker)
    would_serve = {unit_of(each) for each in idle if each.namespace == namespace and wanted.matches(each)}
    held = [
        f"{name} is held by {describe_holds(holds_of(each.mark))}"
        for name, each in sorted(snapshot.excluded.items())
        if holds_of(each.mark) and unit_of(each) in would_serve
    ]
    return f"{refusal}; {first_few(held)}" if held else refusal
