"""`broadcast`."""

import sys
from itertools import count
from typing import Annotated, Any

import msgspec
from typer import Argument, Option

from rollbook.discovery import InvalidInput
from rollbook.discovery._support.decoding import UNREADABLE
from rollbook.discovery._support.secrets import bearer, secret_from_env
from rollbook.watchers import Selector, routing
from rollbook.watchers.routing import BroadcastResult, HttpError, Outcome
from rollbook.watchers.routing.selection import no_match

from ..options import EtcdOption, JsonOption, RelayOption, WhereOption
from ..output import print_json, print_table, say, warn
from ..runner import FAILED, command
from ..watching import watched


@command()
async def broadcast(
    scope: Annotated[str, Argument(metavar="SCOPE", help="NAMESPACE[.COMPONENT[.ENDPOINT]]")],
    method: Annotated[str, Argument(metavar="METHOD", help="Such as POST.")],
    path: Annotated[str, Argument(metavar="PATH", help="Such as /reset_prefix_cache.")],
    data: Annotated[str | None, Option(metavar="JSON", help="The request's body.")] = None,
    timeout: Annotated[float, Option(min=0.001, metavar="SECONDS", help="For all of it.")] = 30,
    minimum: Annotated[
        int | None, Option("--min", min=1, metavar="N", help="First wait for this many workers.")
    ] = None,
    concurrency: Annotated[int, Option(min=1, metavar="N", help="Requests at a time.")] = 100,
    resting: Annotated[bool, Option("--include-resting", help="Also call paused and cordoned workers.")] = False,
    allow_missed: Annotated[
        bool, Option("--allow-missed", help="Succeed though workers were skipped, or came meanwhile.")
    ] = False,
    where: WhereOption = None,
    json: JsonOption = False,
    etcd: EtcdOption = None,
    relay: RelayOption = None,
) -> int:
    """Send one HTTP request to every worker. Exits with 0 only if each one succeeded, and none was missed.

    ROLLBOOK_ENGINE_API_KEY, if it is set, is sent as a bearer token.
    """
    key = secret_from_env("ROLLBOOK_ENGINE_API_KEY")
    options: dict[str, Any] = {"headers": bearer(key)}
    if data is not None:
        try:
            options["json"] = msgspec.json.decode(data)
        except UNREADABLE as error:
            raise InvalidInput(f"--data is not JSON: {error}") from None
    selector, done = Selector.parse(where or ()), count(1)

    def show_progress(_: Outcome[Any], total: int) -> None:
        if sys.stderr.isatty():
            number = next(done)
            print(f"\r{number} of {total} done" if number < total else "\r\x1b[K", end="", file=sys.stderr, flush=True)

    async with routing.http_request(method, path, **options) as call, watched(etcd, relay, scope, None) as fleet:
        result = await routing.broadcast(
            fleet,
            call,
            selector,
            concurrency=concurrency,
            timeout=timeout,
            min_workers=minimum or 0,
            include_resting=resting,
            allow_missed=allow_missed,
            progress=show_progress,
        )
        if not result.outcomes:
            raise no_match(fleet.current, selector)
    _print(result, [_document(outcome, key) for outcome in result.outcomes.values()], json)
    if result.stale:
        warn("the view was stale, so workers may have been missed")
    elif not (result.ok or result.errors):
        warn("not every worker was called; see --include-resting, or else --allow-missed")
    return 0 if result.ok else FAILED


def _document(outcome: Outcome[Any], key: str | None) -> dict[str, Any]:
    error = outcome.error
    body = error.body if isinstance(error, HttpError) else outcome.value
    document = {
        "name": outcome.worker.name,
        "url": outcome.worker.url,
        "ok": error is None,
        "error": error and (str(error) or type(error).__name__),
        "seconds": round(outcome.seconds, 4),
    }
    return document | {"body": _without(key.strip(), body) if key and key.strip() else body}


def _without(key: str, body: Any) -> Any:
    """An engine may repeat its key, as in a command line."""
    if isinstance(body, dict):
        return {name: _without(key, value) for name, value in body.items()}
    if isinstance(body, list):
        return [_without(key, value) for value in body]
    return body.replace(key, "[key]") if isinstance(body, str) else body


def _print(result: BroadcastResult[Any], documents: list[dict[str, Any]], json: bool) -> None:
    if json:
        others = {"skipped": result.skipped, "joined": result.joined, "left": result.left}
        print_json(
            {"ok": result.ok, "revision": result.revision, "stale": result.stale, "workers": documents, **others}
        )
        return
    rows = [
        (each["name"], "ok" if each["ok"] else "failed", f"{each['seconds'] * 1000:.0f} ms", _detail(each))
        for each in documents
    ]
    rows += [(name, "skipped", "", reason) for name, reason in result.skipped.items()]
    rows += [
        (name, "joined", "", "it came or restarted meanwhile, and may have missed the request")
        for name in result.joined
    ]
    rows += [(name, "left", "", "it left meanwhile") for name in result.left]
    print_table(("WORKER", "RESULT", "TIME", "DETAIL"), rows)
    say()
    say(
        f"{len(result.values)} of {len(documents)} succeeded"
        + (f"; {len(result.skipped)} skipped" if result.skipped else "")
    )


def _detail(document: dict[str, Any]) -> str:
    body = document["body"]
    text = body if isinstance(body, str) else "" if body is None else msgspec.json.encode(body).decode()
    return ": ".join(filter(None, (document["error"], " ".join(text.split())[:80])))
