"""The read side: watching a fleet, and an operator's control of it."""

from .alarms import alarms
from .control import WouldEmpty, clear_marks, cordon, drain, taint, uncordon
from .entries import Exclusion, Group, Worker
from .lookup import find
from .relay import Relay, connect_relay
from .selector import Selector
from .snapshot import Changes, Snapshot
from .watching import Watch, watch

__all__ = [
    "Changes",
    "Exclusion",
    "Group",
    "Relay",
    "Selector",
    "Snapshot",
    "Watch",
    "Worker",
    "WouldEmpty",
    "alarms",
    "clear_marks",
    "connect_relay",
    "cordon",
    "drain",
    "find",
    "taint",
    "uncordon",
    "watch",
]
