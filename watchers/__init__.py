"""The read side: watching a fleet, and an operator's control of it."""

from .announcing import Announcement, announce
from .control.actions import clear_marks, cordon, prune_marks, set_weight, taint, uncordon
from .control.budgets import WouldEmpty
from .control.drain import drain
from .control.frontends import frontends
from .control.restart.passage import Unproved
from .control.restart.rollout import restart
from .fleet.entries import Exclusion, Group, Manifest, Worker
from .fleet.lookup import find
from .fleet.selector import Selector
from .fleet.snapshot import Changes, Snapshot
from .monitoring.alarms import alarms
from .sources.relay import Relay, connect_relay
from .watching import Watch, watch

__all__ = [
    "Announcement",
    "Changes",
    "Exclusion",
    "Group",
    "Manifest",
    "Relay",
    "Selector",
    "Snapshot",
    "Unproved",
    "Watch",
    "Worker",
    "WouldEmpty",
    "alarms",
    "announce",
    "clear_marks",
    "connect_relay",
    "cordon",
    "drain",
    "find",
    "frontends",
    "prune_marks",
    "restart",
    "set_weight",
    "taint",
    "uncordon",
    "watch",
]
