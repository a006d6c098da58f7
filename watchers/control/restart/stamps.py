"""What a rollout leaves in each worker's mark, so that running it again carries on."""

import hashlib
import time
from contextlib import suppress
from typing import Literal, NamedTuple

from ...fleet.entries import Verdict

_VALID_FOR = 86400


class Stamp(NamedTuple):
    stage: Literal["begun", "done"]
    incarnation: str
    """The one that the rollout found."""


class Stamps:
    """Those of one target and command. The digest is too short to tell anything of the command."""

    def __init__(self, target: str, command: str | None, restarts: bool) -> None:
        self._key = hashlib.sha256(repr((target, command, restarts)).encode()).hexdigest()[:6]

    def text(self, stamp: Stamp) -> str:
        return f"{self._key} {time.time():.0f} {stamp.stage} {stamp.incarnation}"

    def is_ours(self, text: str) -> bool:
        return text.startswith(f"{self._key} ")

    def is_begun(self, verdict: Verdict | None) -> bool:
        return (stamp := self.read(verdict)) is not None and stamp.stage == "begun"

    def is_done(self, verdict: Verdict | None) -> bool:
        return (stamp := self.read(verdict)) is not None and stamp.stage == "done"

    def read(self, verdict: Verdict | None) -> Stamp | None:
        if verdict and verdict.mark and self.is_ours(verdict.mark.rollout):
            with suppress(ValueError):
                _, when, stage, incarnation = verdict.mark.rollout.split(" ", 3)
                if time.time() - float(when) < _VALID_FOR:
                    return Stamp("done" if stage == "done" else "begun", incarnation)
        return None
