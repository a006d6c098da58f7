"""What a running drain still waits for, as far as its marks and the frontends' records show."""

from collections.abc import Iterable

from rollbook.discovery.format.frontends import Frontend
from rollbook.discovery.frontends.drain_rule import Leaving, who_may_send

from ...fleet.entries import Verdict, group_name_of


def drain_began(verdict: Verdict) -> float:
    """0 unless a drain was begun, by a command or by a sidecar that is stopping. It may be over."""
    if verdict.lifecycle and verdict.lifecycle.state == "draining":
        return verdict.lifecycle.since
    return verdict.mark.drain_since if verdict.mark and verdict.mark.cordoned else 0


def waiting_for(verdict: Verdict, roll_call: int, frontends: Iterable[Frontend]) -> list[str]:
    """Nothing for a drain that is over, with a proof or with none. Only `rollbook drain` tells which."""
    mark, lifecycle = verdict.mark, verdict.lifecycle
    waits = list(who_may_send(Leaving(verdict.name, roll_call, group_name_of(verdict)), frontends, ()).awaited)
    if lifecycle is None:
        return waits
    if lifecycle.in_flight:
        waits.append(f"{lifecycle.in_flight:,} request{'s' * (lifecycle.in_flight > 1)} in its engine")
    elif lifecycle.state == "draining":
        waits.append("its sidecar to stop")
    elif mark and mark.restart:
        waits.append("its engine to restart")
    elif mark and mark.recount and lifecycle.counts_requests and lifecycle.counted_for not in (None, mark.recount):
        waits.append("a fresh count from its engine")
    return waits
