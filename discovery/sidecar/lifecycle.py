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
    "dead",  # Its port refuses connections.
    "exited",  # The process that the sidecar launched has ended.
    "launched",
    "stop",  # The sidecar was told to stop.
]

# A signal that is not listed leaves the state as it is.
TRANSITIONS: dict[State, dict[Signal, State]] = {
    "starting": {"ok": "ready", "asleep": "paused", "exited": "gone", "stop": "draining"},
    "ready": {
        "loading": "starting",
        "asleep": "paused",
        "failing": "unhealthy",
        "hung": "unhealthy",
        "dead": "gone",
        "exited": "gone",
        "stop": "draining",
    },
    "unhealthy": {
        "ok": "ready",
        "loading": "starting",
        "asleep": "paused",
        "dead": "gone",
        "exited": "gone",
        "stop": "draining",
    },
    # Silence leaves it paused: an engine that is taking new weights doesn't answer, and keeps its requests.
    "paused": {
        "ok": "ready",
        "loading": "starting",
        "failing": "unhealthy",
        "dead": "gone",
        "exited": "gone",
        "stop": "draining",
    },
    "gone": {
        "ok": "ready",
        "loading": "starting",
        "asleep": "paused",
        "failing": "starting",
        "hung": "starting",
        "launched": "starting",
    },
    "draining": {"dead": "gone", "exited": "gone"},
}

_SERVING = "ready", "paused", "draining"

# After a second fall, an engine must be well for 2 s before it is ready again; after each further one,
# for twice as long. Staying ready for a while forgives the falls.
LONGEST_PROBATION = 60.0
FORGIVEN_AFTER = 120.0


@dataclass(frozen=True)
class Standing:
    """An engine's state, with what must be remembered of its past. Only `after` leads to another."""

    state: State = "starting"
    reason: str = "the engine has not been probed yet"
    stopping: bool = False
    falls: int = 0
    well_since: float | None = None
    suspect: bool = False
    """One bad answer may be a blip. It takes a second to leave `ready`."""
    exited: bool = False
    """Until the next launch, whatever answers on its port is not this engine."""
    finishing_since: float | None = None
    """Set while an engine that has left service may still finish the requests that it had."""

    @property
    def may_have_requests(self) -> bool:
        return self.state in _SERVING or self.finishing_since is not None

    def after(
        self, signal: Signal, reason: str, now: float, may_finish: bool = False, held: bool = False
    ) -> "Standing":
        """While a cordon holds the engine, to leave `ready` is no fall: it may be restarting on purpose."""
        if (self.stopping and signal not in ("dead", "exited")) or (self.exited and signal not in ("launched", "stop")):
            return self
        if self.state == "ready" and signal in ("failing", "loading") and not self.suspect:
            return replace(self, suspect=True)
        state = TRANSITIONS[self.state].get(signal, self.state)
        if signal != "ok":
            fell = self.state == "ready" and not held and state in ("unhealthy", "gone", "starting")
            finishing = may_finish and self.may_have_requests and state not in _SERVING
            return Standing(
                state,
                reason,
                self.stopping or signal == "stop",
                self.falls + fell,
                exited=signal == "exited" or (self.exited and signal == "stop"),
                finishing_since=(now if self.finishing_since is None else self.finishing_since) if finishing else None,
            )
        well_since = now if self.well_since is None else self.well_since
        probation = min(2.0 ** min(self.falls - 1, 10), LONGEST_PROBATION) if self.falls > 1 else 0
        if self.state not in ("ready", "paused") and now - well_since < probation:
            reason = f"it has failed {self.falls} times lately, and must stay well for {probation:g} s"
            return replace(self, state="unhealthy", reason=reason, well_since=well_since)
        return Standing(state, "", False, 0 if now - well_since > FORGIVEN_AFTER else self.falls, well_since)
