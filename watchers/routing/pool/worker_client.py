"""One worker's client in a pool, and the requests that are bound to it."""

import asyncio
import math
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import anyio

from rollbook.discovery._support.backoff import Backoff
from rollbook.discovery._support.rpc import guarded
from rollbook.discovery._support.telemetry import log
from rollbook.discovery.errors import RollbookError

from ...fleet.entries import Worker
from .factory import ClientFactory
from .loss_rule import Generation

C = TypeVar("C")

_CLOSE_TIMEOUT = 5.0


class WorkerLost(RollbookError, ConnectionError):
    """The worker died, or the connection to it failed, while a request was bound to it."""

    def __init__(self, worker: Worker, reason: str) -> None:
        super().__init__(f"the worker {worker.name} at {worker.url} was lost: {reason}")
        self.worker = worker


class Binding:
    """The pool's side of a ticket. It doesn't keep the ticket alive, so that one which is dropped can be noticed."""

    __slots__ = ("deadline", "error", "release", "scopes", "user")

    def __init__(self) -> None:
        self.error: RollbookError | None = None
        self.deadline = math.inf
        self.release: weakref.WeakMethod[Callable[[], None]] | None = None
        """The ticket's, if that has clean-ups, so that a pool which closes can run them."""
        self.scopes: list[anyio.CancelScope] = []
        """What is being awaited for the request just now."""
        self.user: weakref.ref[asyncio.Task[Any]] | None = None
        """The task that last used the ticket. Weakly, since a task's exception can refer to the ticket."""

    def note_user(self) -> None:
        task = asyncio.current_task()
        self.user = weakref.ref(task) if task else None

    def end(self, error: RollbookError | None, deadline: float) -> None:
        self.error, self.deadline = error, deadline
        for scope in self.scopes:
            scope.deadline = deadline


class WorkerClient(Generic[C]):
    """The client of one worker, for as long as that keeps its identity, and the requests that are bound to it.

    The client is made once, with retries. It is closed once, after it is retired and its last request has ended.
    """

    __slots__ = (
        "_making",
        "_max_in_flight",
        "_reported",
        "bindings",
        "failure",
        "generation",
        "is_full",
        "load",
        "made",
        "retired",
        "strikes",
        "worker",
    )

    def __init__(self, worker: Worker, max_in_flight: float) -> None:
        self.worker = worker
        self.generation: Generation | None = None
        """Fixed when the making of its client starts."""
        self.load = 0.0
        """The requests in flight here, plus what the caller has reported."""
        self.is_full = False
        self.made: list[C] = []
        self.failure: Exception | None = None
        """The factory's last error."""
        self.strikes = 0
        """Grows with each failed connection, until a request succeeds."""
        self.retired = False
        """It takes no more requests."""
        self.bindings: set[Binding] = set()
        self._max_in_flight = max_in_flight
        self._reported = 0.0
        self._making: anyio.CancelScope | None = None

    def bind(self) -> Binding:
        self.bindings.add(binding := Binding())
        self.report_load(self._reported)
        return binding

    def release(self, binding: Binding) -> None:
        self.bindings.remove(binding)
        self.report_load(self._reported)

    def report_load(self, elsewhere: float) -> None:
        own = len(self.bindings)
        self._reported, self.load, self.is_full = elsewhere, own + elsewhere, own >= self._max_in_flight

    @property
    def is_finished(self) -> bool:
        return self.retired and not self.bindings and self._making is None

    def retire(self) -> None:
        self.retired = True
        if self._making:
            self._making.cancel()

    def fail(self, error: Callable[[], RollbookError], grace: float = 0) -> None:
        """End the requests that are still there after `grace` seconds."""
        deadline = anyio.current_time() + grace
        for binding in self.bindings:
            if deadline < binding.deadline:
                binding.end(error(), deadline)

    def reprieve(self) -> None:
        """The worker is back as it was, so the requests that were to end with it run on."""
        now = anyio.current_time()
        for binding in self.bindings:
            if binding.deadline > now:
                binding.end(None, math.inf)

    async def make(self, factory: ClientFactory[C], failed: Callable[[], None]) -> None:
        """Until there is a client, or it is retired."""
        try:
            with anyio.CancelScope() as self._making:
                await self._keep_trying(factory, failed)
        finally:
            self._making = None

    async def close(self, factory: ClientFactory[C]) -> None:
        with anyio.move_on_after(_CLOSE_TIMEOUT, shield=True):
            while self.made:
                await factory.close(self.made.pop())

    async def _keep_trying(self, factory: ClientFactory[C], failed: Callable[[], None]) -> None:
        backoff = Backoff(0.1, 10)
        while not self.retired:
            try:
                await guarded(factory.make(self.worker, self.made.append))
                return
            except Exception as error:
                # Only the type: the factory's own message could hold its credentials.
                if type(self.failure) is not type(error):
                    log.warning("no client for %s yet: the factory raised %s", self.worker.name, type(error).__name__)
                    log.debug("the factory's error", exc_info=True)
                self.failure = error
                failed()
            await backoff.pause()
