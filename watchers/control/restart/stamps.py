"""What a rollout leaves in each worker's mark, so that running it again carries on."""

import hashlib
import time
from contextlib import suppress
from typing import Literal, NamedTuple

from ...fleet.entries import Verdict, as_worker, duty

_VALID_FOR = 86400


class Stamp(NamedTuple):
    key: str
    when: float
    stage: str
    duty: str
    """A digest, by which a successor is known once the worker's card has gone."""
    incarnation: str
    """The one that the rollout found."""


class Stamps:
    """Those of one target and command. The digest is too short to tell anything of the command."""

    def __init__(self, target: str, command: str | None, restarts: bool) -> None:
        self._key = _digest((target, command, restarts))

    def text(self, stage: Literal["begun", "done"], duty: str = "", incarnation: str = "") -> str:
        return f"{self._key} {time.time():.3f} {stage} {duty} {incarnation}"

    def is_ours(self, text: str) -> bool:
        return text.startswith(f"{self._key} ")

    def is_begun(self, verdict: Verdict | None) -> bool:
        return (stamp := self.read(verdict)) is not None and stamp.stage == "begun"

    def is_done(self, verdict: Verdict | None) -> bool:
        return (stamp := self.read(verdict)) is not None and stamp.stage == "done"

    def read(self, verdict: Verdict | None) -> Stamp | None:
        stamp = any_stamp(verdict)
        return stamp if stamp and stamp.key == self._key and time.time() - stamp.when < _VALID_FOR else None


def any_stamp(verdict: Verdict | None) -> Stamp | None:
    """Of whichever rollout, and however old."""
    if verdict and verdict.mark:
        with suppress(ValueError):
            key, when, stage, duty, incarnation = verdict.mark.rollout.split(" ", 4)
            return Stamp(key, float(when), stage, duty, incarnation)
    return None


def duty_digest(verdict: Verdict) -> str:
    return _digest(duty(worker)) if (worker := as_worker(verdict)) else ""


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:6]
