"""From a snapshot to a served request: selection, readiness, a pool of clients, and broadcast."""

from ..fleet.readiness import Model, models
from ..fleet.selector import Selector
from .broadcasting import BroadcastResult, Outcome, broadcast
from .http_call import HttpError, http_request
from .pool.pooling import Pool, pool
from .pool.worker_client import Ticket, WorkerLost
from .selection import NoMatch, select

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
