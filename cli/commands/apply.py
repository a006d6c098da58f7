"""`apply`."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rollbook.watchers import Manifest
from rollbook.watchers.control import manifests
from rollbook.watchers.control.manifests import Difference
from rollbook.watchers.fleet.entries import declaration

from ..acting import DryRunOption
from ..options import EtcdOption, JsonOption, connected
from ..output import print_json, say
from ..runner import command


@command()
async def apply(
    file: Annotated[Path, Argument(metavar="FILE", help="A namespace and its models, in YAML, TOML or JSON.")],
    dry_run: DryRunOption = False,
    prune: Annotated[bool, Option("--prune", help="Remove the namespace's models that the file doesn't name.")] = False,
    json: JsonOption = False,
    etcd: EtcdOption = None,
) -> None:
    """Declare a namespace's models: the workers that each must keep, and how its traffic is split.

    \b
      namespace: prod
      models:
        - name: llama
          min_ready: 2
          splits:
            - {where: [label=version=v2], percent: 5}
    """
    declared = manifests.read_manifest_file(file)
    async with connected(etcd) as connection:
        differences = await manifests.apply(connection, declared, prune=prune, dry_run=dry_run)
    named = {model.name for model in declared.models}
    kinds = {each.model: _kind(each, each.model in named) for each in differences}
    if json:
        models = [each._asdict() | {"change": kinds[each.model]} for each in differences]
        print_json({"namespace": declared.namespace, "dry_run": dry_run, "models": models})
        return
    for each in differences:
        for line in _describe(each, kinds[each.model]):
            say(line)
    counts = ", ".join(f"{count} {kind}" for kind, count in Counter(kinds.values()).items()) or "no models"
    say(f"{declared.namespace}: {counts}" + ("; nothing was written, since this is a dry run" if dry_run else ""))


def _kind(difference: Difference, is_named: bool) -> str:
    _, before, after = difference
    if before is None or after is None:
        return "removed" if before else "added"
    return "changed" if before != after else "unchanged" if is_named else "kept"


def _describe(difference: Difference, kind: str) -> Iterator[str]:
    model, before, after = difference
    if kind == "kept":
        yield f"  {model} is not in the file; --prune would remove it"
    elif kind != "unchanged":
        if before:
            yield f"- {model}: {declaration(before) if isinstance(before, Manifest) else before.reason}"
        if after:
            yield f"+ {model}: {declaration(after)}"
