"""One worker's client in a pool, and the requests that are bound to it."""

from collections.abc import Callable
from typing import Generic, TypeVar

import anyio

from rollbook.discovery._support.backoff import Backoff
from rollbook.discovery._support.latest import Latest
from rollbook.discovery._support.rpc import guarded
from rollbook.discovery._support.telemetry import log
from rollbook.discovery.errors import RollbookError

from ...fleet.entries import Worker
from .factory import ClientFactory

C = TypeVar("C")

_CLOSE_TIMEOUT = 5.0


class WorkerLost(RollbookError, ConnectionError):
    """The worker died while a request was bound to it."""

    def __init__(self, worker: Worker, reason: str) -> None:
        super().__init__(f"the worker {worker.name} at {worker.url} was lost: {reason}")
        self.worker = worker


class Ticket(Generic[C]):
    """A request's hold on a worker."""

    __slots__ = ("client", "error", "scope", "worker")

    def __init__(self, worker: Worker, client: C) -> None:
        self.worker = worker
        self.client = client
        self.scope = anyio.CancelScope()
        self.error: RollbookError | None = None


class WorkerClient(Generic[C]):
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.load = 0.0
        """The requests in flight here, plus what the caller has reported."""
        self.reported = 0.0
        self.tickets: set[Ticket[C]] = set()
        self.made: list[C] = []
        self.failure: Exception | None = None
        """The factory's last error."""
        self.retired = False
        self._making = anyio.CancelScope()
        self._idle = Latest(True)

    def bind(self) -> Ticket[C]:
        self.tickets.add(ticket := Ticket(self.worker, self.made[0]))
        self.load = len(self.tickets) + self.reported
        return ticket

    def release(self, ticket: Ticket[C]) -> None:
        self.tickets.remove(ticket)
        self.load = len(self.tickets) + self.reported
        if self.retired:
            self._idle.set(True)

    def retire(self) -> None:
        """Take no more requests, and close the client after the last."""
        self.retired = True
        self._making.cancel()
        self._idle.set(True)

    def fail(self, error: Callable[[], RollbookError], grace: float = 0) -> None:
        """End the requests that are still there after `grace` seconds."""
        deadline = anyio.current_time() + grace
        for ticket in self.tickets:
            if deadline < ticket.scope.deadline:
                ticket.error, ticket.scope.deadline = error(), deadline

    async def live(
        self, clients: ClientFactory[C], ready: Callable[["WorkerClient[C]"], None], failed: Callable[[], None]
    ) -> None:
        """Make the client, keep it until the slot is retired and idle, and close it once."""
        try:
            with self._making:
                await self._make(clients, failed)
                if not self.retired:
                    ready(self)
            await self._idle.until(lambda _: self.retired and not self.tickets)
        finally:
            with anyio.move_on_after(_CLOSE_TIMEOUT, shield=True):
                for client in self.made:
                    await clients.close(client)

    async def _make(self, clients: ClientFactory[C], failed: Callable[[], None]) -> None:
        backoff = Backoff(0.1, 10)
        while not self.retired:
            try:
                await guarded(clients.make(self.worker, self.made.append))
                return
            except Exception as error:
                # Only the type: the factory's own message could hold its credentials.
                if type(self.failure) is not type(error):
                    log.warning("no client for %s yet: the factory raised %s", self.worker.name, type(error).__name__)
                    log.debug("the factory's error", exc_info=True)
                self.failure = error
                failed()
            await backoff.pause()
