"""Whether a worker that left the routable ones can still finish its requests."""

from typing import NamedTuple

from msgspec import Struct

from ...fleet.entries import Exclusion, Worker, failure_of, group_of
from ...fleet.snapshot import Snapshot


class Generation(Struct, frozen=True, gc=False):
    """A client and its requests are good for as long as this stays the same."""

    url: str
    incarnation: str
    group_incarnation: str

    @classmethod
    def of(cls, worker: Worker, snapshot: Snapshot) -> "Generation":
        group = group_of(snapshot.groups, worker)
        return cls(worker.url, worker.incarnation, group.incarnation if group else "")


class Loss(NamedTuple):
    cause: str
    is_failure: bool = False
    """False where it may have ended in order, with its last answers still on their way."""


def loss_of(name: str, was: Generation, snapshot: Snapshot, narrowed: bool) -> Loss | None:
    verdict = snapshot.get(name)
    if verdict is None:
        # A narrowed watch also loses a worker that merely stops matching.
        return None if narrowed else Loss("it is no longer registered")
    if isinstance(verdict, Exclusion) and (failure := failure_of(verdict)):
        return Loss(f"it is {verdict.state}: {verdict.reason}", failure == "unhealthy")
    if verdict.lifecycle and verdict.lifecycle.incarnation != was.incarnation:
        return Loss("it has restarted")
    group = group_of(snapshot.groups, verdict)
    # The group says nothing of a member that it has replaced, which may still be finishing.
    if group is None or (isinstance(verdict, Exclusion) and verdict.state == "invalid"):
        return None
    if group.failure:
        return Loss(f"its group has {group.lacks}", group.failure == "unhealthy")
    restarted = was.group_incarnation and group.incarnation != was.group_incarnation
    return Loss("a member of its group has restarted") if restarted else None
