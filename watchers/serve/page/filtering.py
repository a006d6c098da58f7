"""What someone types into the page's filter: the command line's conditions, beside states and free text."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import get_args

from rollbook.discovery.errors import InvalidInput
from rollbook.discovery.format.keys import Scope, parse_scope, scopes_of

from ...fleet.entries import ExclusionState, Verdict, state_of
from ...fleet.selector import ANY, CONDITIONS, Selector

MOST_TERMS = 32

_TERM = re.compile(r'(?i:not\s+(?:ready|routable))(?!\S)|(?:\\["\\]|"(?:\\["\\]|[^"])*"?|\S)+')
_READINESS = {"ready": True, "routable": True, "not ready": False, "not routable": False, "down": False}
_STATES = "ready", *get_args(ExclusionState)


def filter_text(query: Iterable[tuple[str, str]]) -> str:
    """From a page's address: `q`, and the parameters that a feed takes. Any other, such as a tracker's, is ignored."""
    return " ".join(
        value if name == "q" else f"{name}={_quoted(value)}"
        for name, value in query
        if value and name in ("q", "scope", *CONDITIONS)
    )


def terms_of(text: str) -> list[str]:
    return _TERM.findall(text)


@dataclass(frozen=True)
class Filter:
    """Every term must hold. Only `words` match in part, or in any case."""

    scope: Scope = ()
    where: Selector = ANY
    pairs: Sequence[Sequence[Selector]] = ()
    """For each bare `K=V`: as a label, a place in the topology, and a taint. One of the three must match."""
    state: str = ""
    ready: bool | None = None
    """Said of a worker, it is whether it is routable. A model or a group has a readiness of its own."""
    words: Sequence[str] = ()

    @classmethod
    def parse(cls, text: str) -> "Filter":
        conditions, pairs, words = [], [], []
        single: dict[str, str] = {}
        ready = None
        if len(terms := terms_of(text)) > MOST_TERMS:
            raise InvalidInput(f"it may have at most {MOST_TERMS} terms")
        for typed in terms:
            term = re.sub(r'\\(["\\])|"', r"\1", typed)
            kind, _, value = term.partition("=")
            if (phrase := " ".join(typed.lower().split())) in _READINESS:
                ready = _READINESS[phrase]
            elif typed.startswith('"') or not (kind and value):
                words.append(term.casefold())
            elif kind in CONDITIONS:
                conditions.append(term)
            elif kind not in ("scope", "state"):
                pairs.append([Selector.parse([f"{each}={term}"]) for each in ("label", "topology", "taint")])
            elif single.setdefault(kind, value) != value:
                raise InvalidInput(f"{kind} can't be both {single[kind]!r} and {value!r}; all conditions must hold")
        if (state := single.get("state", "")) not in ("", *_STATES):
            raise InvalidInput(f"the state {state!r} is not one of {', '.join(_STATES)}")
        return cls(parse_scope(single.get("scope")), Selector.parse(conditions), (*pairs,), state, ready, (*words,))

    @property
    def has_conditions(self) -> bool:
        return bool(self.scope or self.where.narrows or self.pairs or self.state)

    def admits(self, verdict: Verdict) -> bool:
        """By its conditions alone."""
        return (
            self.where.shows(verdict)
            and (not self.scope or self.scope in scopes_of(verdict.name))
            and (not self.state or self.state == state_of(verdict))
            and all(any(each.shows(verdict) for each in ways) for ways in self.pairs)
        )

    def admits_model(self, namespace: str, model: str) -> bool:
        """Whether its conditions hold for the model as a whole, which may have no worker to judge."""
        return self.scope in ((), (namespace,)) and self.where.spares(model) and not (self.pairs or self.state)

    def finds(self, *texts: str) -> bool:
        text = searchable(*texts) if self.words else ""
        return all(word in text for word in self.words)


def searchable(*texts: str) -> str:
    return "\n".join(texts).casefold()


def _quoted(value: str) -> str:
    escaped = re.sub(r'["\\]', r"\\\g<0>", value)
    return f'"{escaped}"' if re.search(r"\s", value) else escaped
