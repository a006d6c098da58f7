"""How an engine's state follows from what is observed of it.

This file knows no engine, socket or clock: observations and the time are given to it.
"""

from dataclasses import dataclass, replace
from typing import Literal

from ..format.records import State

Signal = Literal[
    "ok",
    "loading",
    "asleep",
    "failing",  # It answers with an error.
    "hung",
    "dead",  # Its port refuses connections, or its process has ended.
    "stop",  # The sidecar was told to stop.
]

# A signal that is not listed leaves the state as it is.
TRANSITIONS: dict[State, dict[Signal, State]] = {
    "starting": {"ok": "ready", "asleep": "paused", "stop": "draining"},
    "ready": {
        "loading": "starting",
        "asleep": "paused",
        "failing": "unhealthy",
        "hung": "unhealthy",
        "dead": "gone",
        "stop": "draining",
    },
    "unhealthy": {"ok": "ready", "loading": "starting", "asleep": "paused", "dead": "gone", "stop": "draining"},
    "paused": {
        "ok": "ready",
        "loading": "starting",
        "failing": "unhealthy",
        "hung": "unhealthy",
        "dead": "gone",
        "stop": "draining",
    },
    "gone": {"ok": "ready", "loading": "starting", "asleep": "paused", "failing": "starting", "hung": "starting"},
    "draining": {"dead": "gone"},
}

# After a second fall, an engine must be well for 2 s before it is ready again; after each further one,
# for twice as long. Staying ready for a while forgives the falls.
LONGEST_PROBATION = 60.0
FORGIVEN_AFTER = 120.0


@dataclass(frozen=True)
class Standing:
    state: State = "starting"
    reason: str = "the engine has not been probed yet"
    stopping: bool = False
    falls: int = 0
    well_since: float | None = None
    suspect: bool = False
    """One bad answer may be a blip, and leaving `ready` ends the requests in flight. It takes a second."""

    def after(self, signal: Signal, reason: str, now: float) -> "Standing":
        if self.stopping and signal != "dead":
            return self
        if self.state == "ready" and signal in ("failing", "loading") and not self.suspect:
            return replace(self, suspect=True)
        state = TRANSITIONS[self.state].get(signal, self.state)
        if signal != "ok":
            fell = self.state == "ready" and state in ("unhealthy", "gone", "starting")
            return Standing(state, reason, self.stopping or signal == "stop", self.falls + fell)
        well_since = now if self.well_since is None else self.well_since
        probation = min(2.0 ** min(self.falls - 1, 10), LONGEST_PROBATION) if self.falls > 1 else 0
        if self.state not in ("ready", "paused") and now - well_since < probation:
            reason = f"it has failed {self.falls} times lately, and must stay well for {probation:g} s"
            return replace(self, state="unhealthy", reason=reason, well_since=well_since)
        return Standing(state, "", False, 0 if now - well_since > FORGIVEN_AFTER else self.falls, well_since)


@dataclass(frozen=True)
class Progress:
    """Tells a busy engine from a hung one, by figures that move whenever it works."""

    steps: object = None
    stuck_since: float | None = None

    def after(self, steps: object, running: int, now: float) -> "Progress":
        if steps is None or not running:
            return Progress(steps)
        return self if steps == self.steps and self.stuck_since is not None else Progress(steps, now)

    def stuck_for(self, now: float) -> float:
        return 0 if self.stuck_since is None else now - self.stuck_since
