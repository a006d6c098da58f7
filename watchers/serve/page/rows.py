"""Each thing that the page lists, as the little JSON that it is drawn from."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import asdict

from rollbook.discovery.format.keys import format_scope

from ...control.frontends import Listed
from ...fleet.entries import Capacity, Exclusion, Group, Manifest, Verdict, address_of, as_worker, duty_of, state_of
from ...fleet.model_reports import Cause, ModelReport, cause_of
from ...fleet.snapshot import Snapshot
from ...monitoring.events import Event
from ...outputs.snapshot_json import Document, encode, explanation_document

_MOST_CHIPS = 4
_MOST_CAUSES = 2
# An answer to a roll call takes a moment, and a default Traefik up to 10 s. The alert rule has the same limit.
_USUAL_LAG = 30


def worker_row(verdict: Verdict, since: float | None) -> Document:
    _, model, role = duty_of(verdict) or ("", "", "")
    row: Document = {"name": verdict.name, "url": address_of(verdict), "model": model, "role": role, "since": since}
    row |= {"state": state_of(verdict), "unconfirmed": verdict.unconfirmed}
    if isinstance(verdict, Exclusion):
        return row | {"reason": verdict.reason}
    for field, values in {"taints": verdict.taints, "adapters": verdict.adapters}.items():
        row |= {field: sorted(values)[:_MOST_CHIPS], f"more_{field}": len(values) - _MOST_CHIPS}
    return row


def worker_details(snapshot: Snapshot, verdict: Verdict, since: float | None) -> Document:
    """The card goes as text, since a browser would round its large numbers."""
    document, worker = explanation_document(snapshot, verdict), as_worker(verdict)
    document.pop("runtime_config", None)
    card = worker and msgspec.json.format(encode(document["card"])).decode()
    return document | {"since": since, "card": card, "capacity": worker and Capacity.of(worker)}


def model_row(model: ModelReport) -> Document:
    well, unwell = ("ready", "below minimum") if model.ready else ("idle", "down")
    state = well if model.is_well else unwell
    shown = {name: getattr(model, name) for name in ("roles", "capacity", "differing")}
    return _named(model.namespace, model.name) | shown | {"state": state}


def _named(namespace: str, model: str) -> Document:
    return {"key": f"{namespace}/{model}", "namespace": namespace, "scope": format_scope((namespace,)), "name": model}


def model_problem(model: ModelReport, out: Sequence[Exclusion]) -> Document:
    """Workers that are out for one reason make one cause."""
    reasons = [(each.state, each.reason) for each in map(cause_of, out)]
    distinct = {(each.state, each.reason): each for each in reversed(model.causes)}
    shown = [each for each in model.causes if each in distinct.values()][:_MOST_CAUSES]
    counts = [reasons.count((each.state, each.reason)) for each in shown]
    causes = [asdict(each) | {"others": count - 1} for each, count in zip(shown, counts, strict=True)]
    if not (causes or model.roles):
        causes = [{"reason": "no worker is registered"}]
    row = model_row(model) | {"notes": model.lacks or model.below_minimum, "causes": causes}
    # A ready model's own time is when it became ready.
    since = max(filter(None, (each.since for each in model.causes)), default=None) if model.ready else model.since
    return row | {"since": since, "more_workers": len(out) - sum(counts)}


def crash_problem(cause: Cause) -> Document:
    problem = {"key": cause.worker, "name": "an unknown model", "notes": ["its engine never told one"]}
    return problem | {"state": "crash", "since": cause.since, "causes": [cause]}


def frontend_row(listed: Listed) -> Document:
    frontend, lag = listed
    state = "silent" if frontend.silent else "lagging" if lag > _USUAL_LAG else "current"
    return asdict(frontend) | {"key": frontend.id, "state": state, "lag": lag, "using": len(frontend.using)}


def frontend_problem(listed: Listed, now: float) -> Document | None:
    row = frontend_row(listed)
    if row["state"] == "current":
        return None
    reason = "its server has lost touch with it" if row["silent"] else "it has not applied a cordon or a withdrawal"
    problem = {"name": str(listed.frontend), "since": listed.lag and now - listed.lag, "notes": ["drains wait for it"]}
    return problem | {"key": row["key"], "state": row["state"], "causes": [{"reason": reason}]}


def group_row(group: Group) -> Document:
    state = "ready" if group.ready else "not ready"
    return {"name": group.name, "state": state, "lacks": group.lacks, "size": group.size, "capacity": group.capacity}


def manifest_row(manifest: Manifest) -> Document:
    return asdict(manifest) | _named(manifest.namespace, manifest.model)


def event_row(event: Event) -> Document:
    return asdict(event) | {"key": event.number, "trouble": event.is_trouble}
