"""The group rule: members are routable only while every expected one is ready."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from rollbook.discovery.format.membership import Membership

from ..fleet.entries import Capacity, Entry, Exclusion, ExclusionState, Group, Verdict, Worker, as_worker

_MOST_NAMED = 3


class Member(NamedTuple):
    verdict: Verdict
    """As it would stand outside the group."""
    place: Membership
    claimed: int


def judge_group(name: str, members: Iterable[Member]) -> dict[str, Entry]:
    """The group, and where each of its members stands."""
    # Of two claims to a rank, the newer is the replacement.
    ordered = sorted(members, key=lambda m: (-m.place.launch, m.place.rank, -m.claimed, m.verdict.name))
    lead = ordered[0].place
    entries: dict[str, Entry] = {}
    ranks: dict[int, Verdict] = {}
    for verdict, place, _ in ordered:
        if place.launch != lead.launch:
            misfit = f"it is left from launch {place.launch} of {place.name}, which is now at {lead.launch}"
        elif place.expected != lead.expected:
            misfit = f"it takes {place.name} to have {place.expected} members; rank {lead.rank} says {lead.expected}"
        elif place.rank in ranks:
            misfit = f"rank {place.rank} of {place.name} is also claimed by the newer {ranks[place.rank].name}"
        else:
            ranks[place.rank] = verdict
            continue
        entries[verdict.name] = _exclude(verdict, "invalid", misfit)

    unready = [rank for rank in range(lead.expected) if not _is_ready(ranks.get(rank))]
    lacks = _describe(unready, ranks, lead.expected)
    unconfirmed = any(member.verdict.unconfirmed for member in ordered)
    for verdict in ranks.values():
        if lacks and _is_ready(verdict):
            verdict = _exclude(verdict, "waiting", f"its group {lead.name} has {lacks}")
        entries[verdict.name] = replace(verdict, unconfirmed=True) if unconfirmed else verdict
    entries[name] = Group(
        name,
        lead.expected,
        lead.launch,
        tuple(ranks[rank].name if rank in ranks else "" for rank in range(lead.expected)),
        lead.expected - len(unready),
        lacks,
        Capacity.sum([Capacity.of(each.runtime_config) for each in ranks.values() if isinstance(each, Worker)]),
    )
    return entries


def _is_ready(verdict: Verdict | None) -> bool:
    return verdict is not None and (isinstance(verdict, Worker) or verdict.state == "headless")


def _exclude(verdict: Verdict, state: ExclusionState, reason: str) -> Exclusion:
    return Exclusion(
        verdict.name,
        state,
        reason,
        verdict.url,
        as_worker(verdict),
        verdict.lifecycle,
        verdict.mark,
        verdict.unconfirmed,
    )


def _describe(unready: list[int], ranks: dict[int, Verdict], size: int) -> str:
    if not unready:
        return ""
    parts = []
    for rank in unready[:_MOST_NAMED]:
        if isinstance(verdict := ranks.get(rank), Exclusion):
            host = verdict.url.partition("//")[2].partition("/")[0]
            parts.append(f"rank {rank}{f' on {host}' if host else ''} is {verdict.state}")
        else:
            parts.append(f"rank {rank} is missing")
    if len(unready) > _MOST_NAMED:
        parts.append(f"and {len(unready) - _MOST_NAMED} more")
    return f"{size - len(unready)} of {size}: {', '.join(parts)}"
