"""Whether a budget allows workers to leave."""

from collections.abc import Collection, Mapping

from rollbook.discovery.errors import RollbookError
from rollbook.discovery.format.holds import holds_of
from rollbook.discovery.format.keys import manifest_name
from rollbook.discovery.format.records import Hold

from ..fleet.entries import duty, group_name_of, units_by_duty
from ..fleet.snapshot import Snapshot

_MOST_NAMED = 5


class WouldEmpty(RollbookError):
    """The change would take a role of a model below its `min_ready`, or below one where none is declared."""


def check_budgets(snapshot: Snapshot, leaving: Collection[str]) -> None:
    """A group counts as one, and leaves with any of its members. What is not routable now costs nothing."""
    lost = set(leaving)
    for name in leaving:
        group = snapshot.groups.get(group_name_of(snapshot.get(name)))
        if group and group.name not in lost and name in group.members:
            lost.add(group.name)
    refusals = []
    for (namespace, model, role), units in sorted(units_by_duty(snapshot.workers.values()).items()):
        manifest, left = snapshot.manifest(namespace, model), units - lost
        minimum = manifest.min_ready if manifest else 1
        if left != units and (unread := snapshot.excluded.get(manifest_name(namespace, model))):
            refusals.append(f"{model!r} in {namespace} with a minimum that is unknown, since {unread.reason}")
        elif len(left) < min(minimum, len(units)):
            count = f"only {_some(sorted(left))}" if left else "no worker"
            refusal = f"{count} for {model!r} in {namespace} ({role}), which must keep {minimum}"
            held = [
                f"{name} is held by {describe_holds(holds_of(each.mark))}"
                for name, each in sorted(snapshot.excluded.items())
                if holds_of(each.mark) and (_serves(snapshot, name, (namespace, model, role)))
            ]
            refusals.append(f"{refusal}; {_some(held)}" if held else refusal)
    if refusals:
        raise WouldEmpty(f"this leaves {_some(refusals, '; and ')}")


def describe_holds(holds: Mapping[str, Hold]) -> str:
    return " and ".join(
        f"{hold.by or 'an operator'} (hold {name}{hold.reason and ': '}{hold.reason[:200]})"
        for name, hold in sorted(holds.items())
    )


def _serves(snapshot: Snapshot, name: str, wanted: tuple[str, str, str]) -> bool:
    """Whether the excluded worker, or its group, would."""
    group = snapshot.groups.get(group_name_of(snapshot.get(name)))
    members = (snapshot.excluded.get(each) for each in (group.members if group else [name]))
    return any(each and each.worker and duty(each.worker) == wanted for each in members)


def _some(texts: list[str], separator: str = ", ") -> str:
    more = len(texts) - _MOST_NAMED
    return separator.join(texts[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
