"""From a snapshot to a served request: selection, readiness, a pool of clients, and broadcast."""

from ..fleet.readiness import Model, model_names, models
from ..fleet.selector import Selector
from ..fleet.shares import shares
from .broadcasting import BroadcastResult, Outcome, broadcast
from .http_call import HttpError, http_request
from .pool.pooling import Pool, pool
from .pool.prefixes import prompt_prefix
from .pool.ticket import Ticket
from .pool.waiting import QueueFull
from .pool.worker_client import WorkerLost
from .selection import NoMatch, UnknownModel, select

__all__ = [
    "BroadcastResult",
    "HttpError",
    "Model",
    "NoMatch",
    "Outcome",
    "Pool",
    "QueueFull",
    "Selector",
    "Ticket",
    "UnknownModel",
    "WorkerLost",
    "broadcast",
    "http_request",
    "model_names",
    "models",
    "pool",
    "prompt_prefix",
    "select",
    "shares",
]
