"""The read side: watching a fleet, and an operator's control of it."""

from .control.actions import clear_marks, cordon, prune_marks, set_weight, taint, uncordon
from .control.budgets import WouldEmpty
from .control.drain import drain
from .fleet.entries import Exclusion, Group, Manifest, Worker
from .fleet.lookup import find
from .fleet.selector import Selector
from .fleet.snapshot import Changes, Snapshot
from .monitoring.alarms import alarms
from .sources.relay import Relay, connect_relay
from .watching import Watch, watch

__all__ = [
    "Changes",
    "Exclusion",
    "Group",
    "Manifest",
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
    "prune_marks",
    "set_weight",
    "taint",
    "uncordon",
    "watch",
]
