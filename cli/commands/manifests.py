"""`manifests`."""

from typing import Annotated

import yaml
from typer import Argument

from rollbook.discovery import InvalidInput
from rollbook.discovery.format.keys import check_namespace, format_scope
from rollbook.watchers.control.excerpt import Excerpt
from rollbook.watchers.control.manifests import as_document

from ..options import EtcdOption, JsonOption, RelayOption
from ..output import print_json, warn
from ..runner import command
from ..streams import write
from ..watching import read_part


@command()
async def manifests(
    namespace: Annotated[
        str, Argument(metavar="[NAMESPACE]", show_default=False, help="Needed if several have declared models.")
    ] = "",
    json: JsonOption = False,
    etcd: EtcdOption = None,
    relay: RelayOption = None,
) -> None:
    """Print a namespace's declared models, as a file that `rollbook apply` reads."""
    namespace = namespace.removesuffix("/") or namespace  # As a scope spells one that has a dot.
    scope = format_scope((check_namespace(namespace),)) if namespace else ""
    snapshot = await read_part(etcd, relay, scope, Excerpt.add_manifests)
    namespaces = sorted({each.namespace for each in snapshot.manifests.values()})
    if len(namespaces) > 1:
        raise InvalidInput(f"a file holds one namespace; name one of {', '.join(namespaces)}")
    for each in snapshot.excluded.values():
        if each.name.startswith("v1/manifests/"):
            warn(f"{each.name}: {each.reason}")
    document = as_document(namespace or min(namespaces, default="default"), list(snapshot.manifests.values()))
    if json:
        print_json(document)
    else:
        write(yaml.dump(document, Dumper=yaml.CSafeDumper, sort_keys=False))
