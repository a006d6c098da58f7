"""Taints are labels that requests select. Unlike those of Kubernetes, they attract and never repel."""

from collections.abc import Iterable, Mapping

from ..errors import InvalidInput

RESERVED_PREFIX = "dynamo.topology/"


def topology_taints(domains: Mapping[str, str]) -> frozenset[str]:
    return frozenset(f"{RESERVED_PREFIX}{domain}={value}" for domain, value in domains.items())


def checked_taints(taints: Iterable[str], derived: frozenset[str] = frozenset()) -> frozenset[str]:
    """The taints that a caller gave, less those that the card's topology already yields."""
    if isinstance(taints, str):
        raise InvalidInput(f"taints are a set of strings; for one, write {{{taints!r}}}")
    given = frozenset(taints) - derived
    for taint in given:
        if not isinstance(taint, str) or not taint.strip():
            raise InvalidInput(f"a taint is {taint!r}; it must be a string that is not empty")
        if taint.startswith(RESERVED_PREFIX):
            raise InvalidInput(f"the taint {taint!r} is reserved; set runtime_config.topology_domains instead")
    return given
