"""Background work that several blocks share."""

from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import anyio
from anyio.abc import TaskGroup

from .tasks import ShieldedTask, background


class Service(Protocol):
    async def run(self) -> None:
        """Work until cancelled."""


S = TypeVar("S", bound=Service)


@dataclass
class _Running:
    service: Any
    task: ShieldedTask
    users: int = 0


class Services:
    """Work that several blocks share: it starts with its first user, and ends with its last.

    It goes on while its users are being cancelled, so that their shielded clean-up can still rely on it.
    """

    def __init__(self, tasks: TaskGroup) -> None:
        self.tasks = tasks
        self._running: dict[Hashable, _Running] = {}

    @asynccontextmanager
    async def share(self, make: Callable[..., S], *args: Hashable) -> AsyncIterator[S]:
        """The one running `make(*args)`."""
        key = (make, *args)
        running = self._running.get(key)
        if running is None:
            service = make(*args)
            running = self._running[key] = _Running(service, ShieldedTask(self.tasks, service.run))
        running.users += 1
        try:
            yield running.service
        finally:
            running.users -= 1
            if not running.users:
                del self._running[key]
                running.task.close()
                with anyio.CancelScope(shield=True):
                    await running.task.ended.wait()

    def close(self) -> None:
        """Stop all the work, whoever still uses it."""
        for running in self._running.values():
            running.task.close()


@asynccontextmanager
async def open_services() -> AsyncIterator[Services]:
    async with background() as tasks:
        services = Services(tasks)
        try:
            yield services
        finally:
            services.close()
