"""Announcing a frontend through whichever relay its watch follows."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from typing import Any

import anyio
import grpc

from rollbook.discovery._support.latest import Latest
from rollbook.discovery._support.rpc import guarded
from rollbook.discovery._support.tasks import ShieldedTask, background
from rollbook.discovery._support.telemetry import log
from rollbook.discovery._support.timing import Timing
from rollbook.discovery.errors import Unreachable
from rollbook.discovery.format.frontends import Frontend

from ..wire import discovery_pb2 as pb
from ..wire.messages import report_message

Opener = Callable[[], "grpc.aio.StreamStreamCall[Any, Any]"]
"""Starts an `Announce` call on the connection of the present `Watch`."""


class RelayReporter:
    """Sends `describe()` whenever `news` is set and the answer has changed, and starts over with each connection."""

    def __init__(
        self, openers: Latest[Opener | None], describe: Callable[[], Frontend], news: Latest[None], timing: Timing
    ) -> None:
        self.has_answer = Latest(False)
        self._openers, self._describe, self._news, self._timing = openers, describe, news, timing
        self._signing_off = False
        self._signed_off = anyio.Event()
        self._has_warned = False

    async def run(self) -> None:
        openers = self._openers.reader()
        while True:
            async with background() as tasks:
                if opener := self._openers.value:
                    tasks.start_soon(self._keep_reporting, opener)
                await openers.next()

    async def sign_off(self) -> None:
        if self._describe().silent:  # Its router goes on, so the relay must count it as lost.
            return
        self._signing_off = True
        self._news.set(None)
        if self._openers.value and not self._has_warned:
            with anyio.move_on_after(self._timing.sign_off_timeout, shield=True):
                await self._signed_off.wait()

    async def _keep_reporting(self, opener: Opener) -> None:
        while True:
            try:
                await self._report(opener())
                return self._signed_off.set()
            except (grpc.aio.AioRpcError, grpc.aio.UsageError, Unreachable) as error:
                if isinstance(error, grpc.aio.AioRpcError) and error.code() in _REFUSALS and not self._has_warned:
                    log.warning("no drain can wait for this process's requests: the relay says %s", error.details())
                    self._has_warned = True
                self.has_answer.set(True)
            await anyio.sleep(self._timing.pause_when_denied if self._has_warned else self._timing.longest_backoff)

    async def _report(self, call: "grpc.aio.StreamStreamCall[pb.Report, Any]") -> None:
        """Until it has signed off."""
        try:
            async with background() as tasks:
                tasks.start_soon(self._send_changes, call)
                while await guarded(call.read()) is not grpc.aio.EOF:
                    self.has_answer.set(True)
            if not self._signing_off:
                raise Unreachable("the relay ended the call")
        finally:
            call.cancel()

    async def _send_changes(self, call: "grpc.aio.StreamStreamCall[pb.Report, Any]") -> None:
        sent, news = None, self._news.reader()
        with suppress(grpc.aio.AioRpcError, Unreachable):  # The read gives the reason.
            while True:
                if (report := report_message(self._describe(), self._signing_off)) != sent:
                    await guarded(call.write(sent := report))
                await news.next()


_REFUSALS = grpc.StatusCode.UNIMPLEMENTED, grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED


@asynccontextmanager
async def reporting(reporter: RelayReporter) -> AsyncIterator[None]:
    async with background() as tasks:
        with closing(ShieldedTask(tasks, reporter.run)):
            try:
                yield
            finally:
                await reporter.sign_off()
