"""A request's hold on a worker."""

import inspect
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import TracebackType
from typing import Generic, Self, TypeVar

import anyio

from rollbook.discovery._support.telemetry import log
from rollbook.discovery.errors import Closed, RollbookError

from .connection_errors import Fault, fault_in
from .worker_client import Binding, WorkerClient, WorkerLost

C = TypeVar("C")
T = TypeVar("T")

Cleanup = Callable[[], object]


@dataclass(frozen=True, slots=True)
class Issuer(Generic[C]):
    """What a ticket needs of its pool."""

    take_back: Callable[[WorkerClient[C], Binding, Sequence[Cleanup], bool], None]
    """From any thread. The flag says that the garbage collector may be the caller."""
    blame: Callable[[WorkerClient[C], Fault], None]
    on_lost: "Callable[[Ticket[C]], object] | None"


class Ticket(Generic[C]):
    """One request's claim on a `worker` and its `client`, until it is released.

    It belongs to no task. Whatever is awaited through `run` or `stream`, or inside `async with ticket`, ends
    with `WorkerLost` if the worker dies, and the ticket is then released. So is a ticket that nobody refers to.
    """

    __slots__ = (
        "__weakref__",
        "_binding",
        "_cleanups",
        "_is_released",
        "_issuer",
        "_member",
        "_scope",
        "client",
        "worker",
    )

    def __init__(self, member: WorkerClient[C], issuer: Issuer[C]) -> None:
        self.worker = member.worker
        self.client = member.made[0]
        self._member, self._issuer, self._binding = member, issuer, member.bind()
        self._cleanups: tuple[Cleanup, ...] = ()
        self._is_released = False

    def __repr__(self) -> str:
        return f"<Ticket for {self.worker.name}{', released' if self._is_released else ''}>"

    def __del__(self) -> None:
        if not self._is_released:
            self._is_released = True
            self._issuer.take_back(self._member, self._binding, self._cleanups, True)

    @property
    def error(self) -> RollbookError | None:
        """Set if the request is to end with the worker."""
        return self._binding.error

    def release(self) -> None:
        """The request has ended. This can be called more than once, and from any thread."""
        if not self._is_released:
            self._is_released = True
            self._issuer.take_back(self._member, self._binding, self._cleanups, False)

    def on_release(self, cleanup: Callable[[], object]) -> None:
        """Have the pool call `cleanup`, such as a response's `close` or `aclose`, however the ticket ends.

        It must not refer to the ticket.
        """
        self._check()
        self._cleanups += (cleanup,)
        self._binding.release = weakref.WeakMethod(self.release)

    async def run(self, work: Awaitable[T]) -> T:
        """Await something that talks to the worker. A connection that fails is `WorkerLost` too."""
        if self._is_released and inspect.iscoroutine(work):
            work.close()
        scope = self._enter()
        self._binding.note_user()
        try:
            with scope:
                result = await work
                self._member.strikes = 0
                return result
        except Exception as error:
            is_own = isinstance(error, WorkerLost) and error.worker.name == self.worker.name
            if not (fault := "broken" if is_own else fault_in(error)):
                raise
            self._issuer.blame(self._member, fault)
            if isinstance(error, WorkerLost):
                self._binding.error = error
            else:  # Only the type: the client's own message could hold its credentials.
                self._binding.error = WorkerLost(self.worker, f"the connection failed with {type(error).__name__}")
                self._binding.error.__cause__ = error
        finally:
            self._binding.scopes.remove(scope)
        await self._end_with_worker()
        assert self.error
        raise self.error

    async def stream(self, chunks: AsyncIterable[T]) -> AsyncGenerator[T, None]:
        """Each of the chunks, read as by `run`. The ticket is released when the stream ends, in whatever way."""
        try:
            source = aiter(chunks)
            with suppress(StopAsyncIteration):
                while True:
                    yield await self.run(anext(source))
        finally:
            self.release()

    async def __aenter__(self) -> Self:
        self._scope = self._enter().__enter__()
        if self._binding.user:
            self._binding.note_user()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            was_ended = self._scope.__exit__(kind, error, trace)
            if error is None:
                self._member.strikes = 0
            elif self.error:
                await self._end_with_worker()
            elif fault_in(error) == "unreachable":  # A broken connection may be the one to the block's own caller.
                self._issuer.blame(self._member, "unreachable")
        finally:
            self._binding.scopes.remove(self._scope)
            self.release()
        if was_ended and self.error:
            raise self.error from None

    def _check(self) -> None:
        if self._is_released:
            raise self.error or Closed(f"the ticket for {self.worker.name} has been released")

    def _enter(self) -> anyio.CancelScope:
        self._check()
        self._binding.scopes.append(scope := anyio.CancelScope(deadline=self._binding.deadline))
        return scope

    async def _end_with_worker(self) -> None:
        try:
            if isinstance(self.error, WorkerLost) and self._issuer.on_lost and not self._is_released:
                await settle(self._issuer.on_lost, self)
        finally:
            self.release()


async def settle(callback: Callable[..., object], *arguments: object) -> None:
    """Run a user's callback, async or not, whose failure is only logged."""
    try:
        if inspect.isawaitable(result := callback(*arguments)):
            await result
    except Exception:
        log.exception("a pool's callback failed")
