"""The workers that a selector matches, or why there are none."""

from collections.abc import Container
from itertools import islice

from rollbook.discovery._support.prose import first_few
from rollbook.discovery.errors import RollbookError

from ..fleet.entries import Worker
from ..fleet.index import matching
from ..fleet.selector import Facet, Selector, term
from ..fleet.snapshot import Snapshot

_MOST_NAMED = 3
# Explaining costs as much as the workers that are looked at, and a bad request must stay cheap.
_MOST_EXAMINED = 1000


class NoMatch(RollbookError, LookupError):
    """No routable worker meets the conditions. The message says which condition removed whom."""


class UnknownModel(NoMatch):
    """Nothing in a live view knows the model's name. A gateway answers 404, and to any other `NoMatch` 503."""


def select(snapshot: Snapshot, where: Selector) -> list[Worker]:
    """The routable workers that match, by name. Raises `NoMatch` if there are none."""
    if not isinstance(where, Selector):
        raise not_a_selector(where)
    found = matching(snapshot, where)
    if not found:
        raise no_match(snapshot, where)
    return [found[name] for name in sorted(found)]


def not_a_selector(given: object) -> TypeError:
    return TypeError(f'give a Selector, such as Selector(model="llama"), and not a {type(given).__name__}')


def is_unknown(snapshot: Snapshot, model: str | None, known: Container[str] = ()) -> bool:
    """No card, manifest or last words have the name. A stale view can't tell: the model may have come since."""
    if model is None or snapshot.status != "live" or model in known:
        return False
    where = Selector(model=model)
    return not (
        any(each.model == model for each in snapshot.manifests.values())
        or matching(snapshot, where)
        or any(map(where.shows, snapshot.excluded.values()))
    )


def no_match(snapshot: Snapshot, *conditions: Selector, known: Container[str] = ()) -> NoMatch:
    """The last of the conditions is the request's own. `known` has further models that are not unknown."""

    def objection(worker: Worker) -> Facet | None:
        return next(filter(None, (where.objection(worker) for where in conditions)), None)

    removed: dict[Facet | None, list[str]] = {}
    for worker in islice(snapshot.workers.values(), _MOST_EXAMINED):
        removed.setdefault(objection(worker), []).append(worker.name)
    order = [facet for where in conditions for facet in (*where.required, *where.forbidden)]
    causes = [
        f"{term(facet)} removed {first_few(sorted(removed[facet]), _MOST_NAMED)}"
        for facet in dict.fromkeys(order)
        if facet in removed
    ]
    if len(snapshot.workers) > _MOST_EXAMINED:
        causes[:1] = [f"of {_MOST_EXAMINED} workers out of {len(snapshot.workers)}, {''.join(causes[:1])}"]
    unroutable = [
        f"{each.name} is {each.state}"
        for each in islice(snapshot.excluded.values(), _MOST_EXAMINED)
        if each.worker and objection(each.worker) is None
    ]
    if unroutable:
        causes.append(f"not routable: {first_few(sorted(unroutable), _MOST_NAMED)}")
    wanted = " ".join(str(where) for where in conditions if where.narrows)
    why = "; ".join(causes) or "none is routable in this scope"
    kind = UnknownModel if is_unknown(snapshot, conditions[-1].model, known) else NoMatch
    return kind(f"no worker matches {wanted}: {why}" if wanted else f"no worker can be used: {why}")
