"""Whether a worker that left the routable ones can still finish its requests."""

from ...fleet.entries import Exclusion, Worker, as_worker, group_of
from ...fleet.snapshot import Snapshot

_DEAD = ("unhealthy", "gone", "starting")


def cause_of_death(worker: Worker, snapshot: Snapshot, narrowed: bool) -> str:
    """Why it can't, or nothing."""
    verdict = snapshot.get(worker.name)
    if verdict is None:
        # A narrowed watch also loses a worker that merely stops matching.
        return "" if narrowed else "it is no longer registered"
    if isinstance(verdict, Exclusion) and verdict.state in _DEAD:
        return f"it is {verdict.state}: {verdict.reason}"
    if (group := group_of(snapshot.groups, verdict)) and any(_is_dead(snapshot, each) for each in group.members):
        return f"its group has {group.lacks}"
    now = as_worker(verdict)
    return "it has restarted" if now and now.incarnation != worker.incarnation else ""


def _is_dead(snapshot: Snapshot, member: str) -> bool:
    return not member or (member in snapshot.excluded and snapshot.excluded[member].state in _DEAD)
