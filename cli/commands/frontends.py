"""`frontends`."""

from msgspec.structs import asdict

from rollbook import watchers
from rollbook.watchers.control.frontends import Listed

from ..options import EtcdOption, JsonOption, ScopeArgument, connected
from ..output import listed, print_json, print_table, say
from ..runner import command


@command()
async def frontends(scope: ScopeArgument = "", json: JsonOption = False, etcd: EtcdOption = None) -> None:
    """List whatever routes requests, and so is waited for by a drain.

    LAG is how long a frontend has left a cordon unapplied. USING names the leaving workers that it has requests on.
    """
    async with connected(etcd) as connection:
        found = await watchers.frontends(connection, scope)
    if json:
        print_json({"frontends": [asdict(each) | {"using": sorted(each.using), "lag": lag} for each, lag in found]})
    elif not found:
        say("no frontend has announced itself")
    else:
        print_frontends(found)


def print_frontends(found: list[Listed]) -> None:
    print_table(
        ("HOST", "KIND", "NAME", "SCOPE", "LAG", "USING"),
        (
            (each.host, each.kind, each.name, each.scope or "all", _lag(lag, each.silent), listed(each.using))
            for each, lag in found
        ),
    )


def _lag(seconds: float, is_silent: bool) -> str:
    return (f"{seconds:.1f}s" if seconds else "0s") + ", silent" * is_silent
