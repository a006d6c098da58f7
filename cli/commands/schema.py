"""`schema`."""

import json
from typing import Annotated

from typer import Argument

from rollbook.discovery import InvalidInput
from rollbook.discovery.sidecar.config_files import card_schema, config_schema
from rollbook.watchers.control.manifests import manifest_schema

from ..runner import command
from ..streams import write

SCHEMAS = {"config": config_schema, "card": card_schema, "manifest": manifest_schema}


@command()
async def schema(kind: Annotated[str, Argument(metavar="|".join(SCHEMAS), help="The kind of file.")]) -> None:
    """Print the JSON Schema of a file that rollbook reads, so that an editor can complete and check it.

    \b
      rollbook schema config > rollbook-config.schema.json
    """
    if kind not in SCHEMAS:
        raise InvalidInput(f"there is no schema {kind!r}; there are {', '.join(SCHEMAS)}")
    write(json.dumps(SCHEMAS[kind](), indent=2) + "\n")
