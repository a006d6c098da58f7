"""From a snapshot to a served request: selection, readiness, a pool of clients, and broadcast."""

from ..selector import Selector
from .broadcasting import BroadcastResult, Outcome, broadcast
from .pooling import Pool, pool
from .readiness import Model, models
from .requests import HttpError, http_request
from .selection import NoMatch, select
from .slots import Ticket, WorkerLost

__all__ = [
    "BroadcastResult",
    "HttpError",
    "Model",
    "NoMatch",
    "Outcome",
    "Pool",
    "Selector",
    "Ticket",
    "WorkerLost",
    "broadcast",
    "http_request",
    "models",
    "pool",
    "select",
]
