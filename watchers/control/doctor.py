"""Checks an etcd cluster and the records in it. Each finding says what to do."""

import re
import shlex
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple

from rollbook.discovery._support.tasks import gather
from rollbook.discovery.errors import AccessDenied, Compacted, EtcdError, NoSpace, Unreachable
from rollbook.discovery.etcd import Link, Settings
from rollbook.discovery.etcd import etcd_pb2 as pb
from rollbook.discovery.etcd.dialling import servers_behind
from rollbook.discovery.etcd.failures import Forbidden
from rollbook.discovery.etcd.link import Token
from rollbook.discovery.etcd.ops import Span
from rollbook.discovery.format.holds import next_expiry
from rollbook.discovery.format.keys import Keyspace
from rollbook.discovery.format.notes import kept_mark
from rollbook.discovery.format.records import is_cordoned
from rollbook.discovery.registrar.worker_keys import keyspace_of

from ..fleet.entries import Exclusion, Worker, has_departed, unapplied_taints
from ..sources.listing import list_once

_DEFAULT_QUOTA = 2 << 30
_UPKEEP_DELAY = 5.0
_UPKEEP = "run `rollbook serve` with an operator's role, which mends this at once; or "
_LONG_HISTORY = 100_000
# From etcd's changelogs: the first patch release with each fix, by minor version. Other minors never had the bug.
_FIXES = (
    ({4: 24, 5: 8}, "a watch can repeat events"),
    ({4: 25, 5: 8}, "a watch can go back in time on a member that catches up"),
    ({4: 31, 5: 13}, "a deposed leader can revoke healthy leases"),
    ({4: 31, 5: 13}, "a lagging watch can lose events after a compaction"),
    ({4: 36, 5: 18}, "a watch can miss a delete made at the compacted revision"),
    ({4: 38, 5: 23, 6: 5}, "renewing a revoked lease can seem to succeed"),
    ({4: 38, 5: 23, 6: 5}, "defragmenting a member that catches up can corrupt it"),
    ({4: 42, 5: 28, 6: 9}, "a member that was paused can give stale reads"),
    ({5: 6}, "a crash can leave members with different data"),
)
_OLDEST_MINOR = 4
_REJOIN = "reconnect it to the other members, or bring back a majority of them"
_PROMOTE = "once it has caught up, `etcdctl member promote` it"


class Finding(NamedTuple):
    level: Literal["ok", "warning", "error"]
    check: str
    message: str
    advice: str = ""


MemberStatus = pb.StatusReply | EtcdError | None
"""None for a member that has a quorum, and shows its status only to root."""


async def diagnose(settings: Settings) -> list[Finding]:
    token = Token()
    statuses: dict[Link, MemberStatus] = {}
    unresolved: list[Finding] = []

    async def ask_all(name: str) -> None:
        try:
            links = [Link(server, settings, token) for server in await servers_behind(name, settings)]
        except Unreachable as error:
            unresolved.append(_failure("endpoint", error))
        else:
            statuses.update(dict.fromkeys(links))
            await gather(partial(_ask_status, link, statuses) for link in links)

    try:
        await gather(partial(ask_all, name) for name in settings.addresses)
        endpoints = {link: _endpoint(link, statuses[link]) for link in _worth_reporting(statuses)}
        findings = [*endpoints.values(), *sorted(unresolved)]
        well = [link for link, finding in endpoints.items() if finding.level == "ok"]
        findings += _cluster([status for status in statuses.values() if isinstance(status, pb.StatusReply)])
        if None in statuses.values():
            findings.append(_needs_root("version and size"))
        if well:
            members = {_member(link, statuses[link]) for link in well}
            try:
                async for finding in _inspect(well[0], keyspace_of(settings), len(members)):
                    findings.append(finding)
            except EtcdError as error:
                findings.append(_failure("quorum", error))
        elif all(finding.level != "error" for finding in findings):
            findings.append(Finding("error", "endpoint", "only learners answer", "list the voting members"))
        return findings
    finally:
        for link in statuses:
            await link.close()


async def _ask_status(link: Link, statuses: dict[Link, MemberStatus]) -> None:
    try:
        with suppress(Forbidden):
            statuses[link] = await link.call("Maintenance/Status", pb.Empty(), pb.StatusReply, link.timing.ping_timeout)
        if statuses[link] is None:
            await link.reach()
    except EtcdError as error:
        statuses[link] = error


def _worth_reporting(statuses: dict[Link, MemberStatus]) -> list[Link]:
    """A name such as localhost has IPv4 and IPv6 addresses, and it is no fault if etcd listens on only one kind."""
    answering = [link.server for link, status in statuses.items() if not isinstance(status, Unreachable)]
    heard = {(server.name, server.is_ipv6) for server in answering}
    return [
        link
        for link in sorted(statuses, key=lambda link: link.server)
        if (link.server.name, link.server.is_ipv6) in heard or (link.server.name, not link.server.is_ipv6) not in heard
    ]


def _member(link: Link, status: MemberStatus) -> object:
    """Equal for two addresses of one member."""
    return status.header.member_id if isinstance(status, pb.StatusReply) else link.server.address


def _needs_root(what: str) -> Finding:
    return Finding("warning", "credentials", f"this etcd shows its {what} only to root", "run doctor as root to check")


def _failure(check: str, error: EtcdError) -> Finding:
    if isinstance(error, AccessDenied):
        return Finding("error", "credentials", str(error), "check the ETCD_AUTH_* settings, and the user's roles")
    if "no leader" in str(error):
        return Finding("error", "quorum", str(error), _REJOIN)
    if "is a learner" in str(error):
        return Finding("warning", "endpoint", str(error), _PROMOTE)
    return Finding("error", check, str(error), "start that member, or correct ETCD_ENDPOINTS")


def _endpoint(link: Link, status: MemberStatus) -> Finding:
    if isinstance(status, EtcdError):
        return _failure("endpoint", status)
    if status is None:
        return Finding("ok", "endpoint", f"{link.address} answers")
    if status.is_learner:
        return Finding("warning", "endpoint", f"{link.address} is a learner, which serves no clients", _PROMOTE)
    if not status.leader:
        return Finding("error", "quorum", f"{link.address} has no leader", _REJOIN)
    return Finding("ok", "endpoint", f"{link.address} answers, with etcd {status.version}")


def _cluster(statuses: Sequence[pb.StatusReply]) -> Iterator[Finding]:
    if len({status.header.cluster_id for status in statuses}) > 1:
        yield Finding(
            "error", "endpoint", "the endpoints belong to different clusters", "list only one cluster's members"
        )
    for version in sorted({status.version for status in statuses}):
        yield check_version(version)
    if statuses:
        fullest = max(statuses, key=lambda status: status.db_size)
        quota = fullest.db_size_quota if fullest.db_size_quota > 0 else _DEFAULT_QUOTA
        of = "its quota" if fullest.db_size_quota > 0 else "the default quota"
        message = f"the database takes {fullest.db_size / 2**20:,.1f} MiB, {fullest.db_size / quota:.0%} of {of}"
        if fullest.db_size > 0.8 * quota:
            yield Finding(
                "warning", "quota", message, "compact and run `etcdctl defrag`, or raise --quota-backend-bytes"
            )
        else:
            yield Finding("ok", "quota", message)


def check_version(version: str) -> Finding:
    major, minor, patch = (*map(int, re.findall(r"\d+", version)), 0, 0, 0)[:3]
    if (major, minor) < (3, _OLDEST_MINOR):
        return Finding("error", "version", f"etcd {version} is too old", _upgrade_advice(_OLDEST_MINOR + 1))
    if bugs := [bug for fixed, bug in _FIXES if major == 3 and patch < fixed.get(minor, 0)]:
        return Finding("warning", "version", f"in etcd {version}, {'; '.join(bugs)}", _upgrade_advice(minor))
    return Finding("ok", "version", f"etcd {version} has none of the watch or lease bugs that rollbook knows of")


def _upgrade_advice(minor: int) -> str:
    patch = max(fixed.get(minor, 0) for fixed, _ in _FIXES)
    return f"upgrade to the newest 3.{minor}, and at least to 3.{minor}.{patch}"


async def _inspect(link: Link, keys: Keyspace, answering: int) -> AsyncIterator[Finding]:
    readable = Span(keys.everything[0])
    revision = await link.revision(readable.start)
    await link.range(Span(*keys.everything), limit=1, keys_only=True)
    yield Finding("ok", "credentials", "the records can be read")
    yield await _frontend_access(link, keys)
    for what, check in (("members", partial(_quorum, link, answering)), ("alarms", partial(_alarms, link))):
        try:
            yield await check()
        except Forbidden:
            yield _needs_root(what)
    yield await _compaction(link, readable, revision)
    for finding in await _records(link, keys):
        yield finding


async def _frontend_access(link: Link, keys: Keyspace) -> Finding:
    span = Span(*keys.span("frontends", ()))
    try:
        await link.range(span, limit=1, keys_only=True)
        with suppress(NoSpace):  # Another check tells of that.
            await link.check_writable(span.start)
    except Forbidden:
        grant = f"etcdctl role grant-permission ROLE --prefix=true readwrite {shlex.quote(span.start.decode())}"
        message = "this role can't announce a frontend, or can't see them, so drains have no proof"
        return Finding("warning", "frontends", message, f"run `{grant}`; `read` will do for a sidecar")
    return Finding("ok", "frontends", "frontends can be announced and seen")


async def _quorum(link: Link, answering: int) -> Finding:
    members = (await link.call("Cluster/MemberList", pb.Empty(), pb.MembersReply)).members
    voters = sum(not member.is_learner for member in members)
    if voters < 3:
        return Finding(
            "warning", "quorum", f"a cluster of {voters} survives no failure", "run three members in production"
        )
    if answering < voters:
        return Finding(
            "warning", "quorum", f"{answering} of {voters} members were reached", "list all in ETCD_ENDPOINTS"
        )
    return Finding("ok", "quorum", f"all {voters} members answer")


async def _alarms(link: Link) -> Finding:
    kinds = {alarm.kind for alarm in (await link.call("Maintenance/Alarm", pb.Empty(), pb.AlarmsReply)).alarms}
    if pb.AlarmsReply.Alarm.CORRUPT in kinds:
        return Finding("error", "alarms", "a member's data is corrupt", "remove that member, and add it back empty")
    if kinds:
        advice = "compact, then run `etcdctl defrag` and `etcdctl alarm disarm`"
        return Finding("error", "alarms", "etcd is out of space, and refuses new workers", advice)
    return Finding("ok", "alarms", "none is raised")


async def _compaction(link: Link, readable: Span, revision: int) -> Finding:
    try:
        await link.range(readable, revision=1)
    except Compacted:
        return Finding("ok", "compaction", "history has been compacted")
    message = f"history has never been compacted, and holds {revision:,} revisions"
    if revision > _LONG_HISTORY:
        return Finding("warning", "compaction", message, "run etcd with --auto-compaction-retention=1h")
    return Finding("ok", "compaction", message, "make sure that etcd runs with --auto-compaction-retention")


async def _records(link: Link, keys: Keyspace) -> list[Finding]:
    findings = []

    def check_lease(_: bytes, kv: pb.KeyValue) -> None:
        if not (parsed := keys.parse(kv.key)) or parsed[0] == "marks":
            return
        if parsed[0] == "lifecycle" and kept_mark(kv.value):
            if kv.lease:  # Otherwise the worker has stopped, and left the mark there on purpose.
                message = f"etcd has lost the mark of {parsed[1]}, which keeps it, but not if it is killed"
                findings.append(Finding("warning", "marks", message, f"{_UPKEEP}cordon or taint it again"))
        elif not kv.lease:
            message = f"{keys.printable(kv.key)} has no lease, so it will outlive its worker"
            findings.append(Finding("warning", "leaseless", message, "have its writer put it under a lease"))

    snapshot = await list_once(link, keys, (), check_lease)
    findings += sorted(filter(None, map(_examine, snapshot.verdicts())))
    return findings or [Finding("ok", "records", f"all are valid; routable workers: {len(snapshot.workers)}")]


def _examine(verdict: Worker | Exclusion) -> Finding | None:
    name = verdict.name
    if isinstance(verdict, Exclusion) and verdict.exposed:
        return Finding("error", "cordon", f"{name}: {verdict.reason}", f"{_UPKEEP}cordon it again")
    if lost := unapplied_taints(verdict):
        message = f"{name} has overwritten the operator's taint {min(lost)!r}, so Dynamo's routers don't see it"
        return Finding("warning", "taints", message, f"{_UPKEEP}add the taint again")
    if next_expiry(verdict.mark) < time.time() - _UPKEEP_DELAY:
        return Finding("warning", "cordon", f"{name} has an expired hold that nothing lifts", f"{_UPKEEP}uncordon it")
    if isinstance(verdict, Worker):
        return None
    if verdict.state == "cordoned" and not is_cordoned(verdict.mark):
        return Finding("warning", "cordon", f"{name}: {verdict.reason}", f"{_UPKEEP}uncordon it")
    if verdict.state == "invalid":
        advice = "if a newer Dynamo or rollbook wrote it, upgrade this rollbook; if not, correct its writer"
        return Finding("error", "invalid", f"{name}: {verdict.reason}", advice)
    if verdict.state == "incomplete":
        return Finding("warning", "orphaned", f"{name}: {verdict.reason}", "if this lasts, restart the worker")
    if has_departed(verdict) and not verdict.last_words:
        return Finding(
            "warning",
            "orphaned",
            f"{name}: {verdict.reason}",
            f"if it won't, `rollbook marks clear {name}`, or `rollbook marks prune`",
        )
    return None
