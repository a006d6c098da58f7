"""Reading a few series from a Prometheus page."""

import re
from typing import NamedTuple

_SAMPLE = re.compile(r"([^\s{]+)(?:\{(.*)\})?\s+(\S+)(?:\s+\d+)?\s*")
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


class Sample(NamedTuple):
    name: str
    labels: dict[str, str]
    value: float


class Metrics:
    """The series whose names start with one of the prefixes. A series that is not there is None, never zero."""

    def __init__(self, page: bytes, prefixes: tuple[str, ...]) -> None:
        self._samples = []
        # Parsing all of a large page every few seconds would be most of a sidecar's work.
        for line in page.decode(errors="replace").splitlines():
            if line.startswith(prefixes) and (match := _SAMPLE.fullmatch(line)):
                try:
                    value = float(match[3])
                except ValueError:
                    continue
                if 0 <= value < 2**63:
                    self._samples.append(Sample(match[1], dict(_LABEL.findall(match[2] or "")), value))

    def series(self, name: str, **labels: str) -> list[Sample]:
        return [each for each in self._samples if each.name == name and labels.items() <= each.labels.items()]

    def total(self, *names: str, **labels: str) -> float | None:
        """None unless each of the names is there."""
        found = [self.series(name, **labels) for name in names]
        return sum(sample.value for each in found for sample in each) if all(found) else None
