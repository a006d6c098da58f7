"""Whether a declaration can be used."""

from collections.abc import Iterable

from rollbook.discovery.errors import InvalidInput
from rollbook.discovery.format.manifests import Split, read_declaration

from ..fleet.entries import Exclusion, Manifest
from ..fleet.selector import Selector


def judge_manifest(name: str, namespace: str, model: str, value: bytes) -> Manifest | Exclusion:
    try:
        declared = read_declaration(value)
        for split in declared.splits:
            check_conditions(split.where)
        check_total(declared.splits)
    except InvalidInput as error:
        return Exclusion(name, "invalid", f"the manifest is invalid, and is ignored: {error}")
    return Manifest(name, namespace, model, declared.min_ready, declared.splits)


def check_conditions(where: Iterable[str]) -> None:
    if Selector.parse(where).prefer:
        raise InvalidInput("a preference leaves no worker out, so it can't make a split")


def check_total(splits: Iterable[Split]) -> None:
    if (total := round(sum(split.percent for split in splits), 9)) > 100:
        raise InvalidInput(f"the splits add up to {total:g}%, which is more than 100")
