"""`watch --output`: a file that follows the fleet."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import anyio
from anyio import to_thread

from rollbook.discovery._support.latest import Latest
from rollbook.discovery._support.tasks import background
from rollbook.discovery._support.timing import DEFAULT_TIMING, Timing
from rollbook.discovery.errors import InvalidInput, RollbookError, Unreachable

from ..fleet.departed import Departed
from ..fleet.snapshot import Snapshot
from ..outputs.feeds import Format, Rendering
from ..outputs.hosts import Hosts
from ..outputs.options import RenderOptions
from ..watching import Watch
from .driven import Driven, driving
from .host_names import HostNames
from .notices import Notices
from .reloader import Reloader

# Between two questions to a router that has yet to confirm.
_POLL = 0.05


class Output(NamedTuple):
    path: Path
    format: Format
    options: RenderOptions
    reload: str | None = None
    confirm: str | None = None
    """A URL at which the router tells the stamp of the file that it has loaded."""
    is_sole_way_in: bool = False
    """That URL is the router's listener on loopback, so no request is routed while it refuses connections."""


async def keep_file(
    fleet: Watch,
    output: Output,
    warn: Callable[[str], None],
    show: Callable[[Snapshot], None] = lambda _: None,
    timing: Timing = DEFAULT_TIMING,
) -> None:
    """Until it is cancelled. `show` gets each snapshot after the file. Only a first file that can't be made raises."""
    name = f"file {output.path}"
    async with driving(fleet, name, timing, output.format.is_routed_by) as driven, background() as tasks:
        hosts = Hosts(tasks, timing, {}, lambda: driven.changes.set(None))
        keeper = _Keeper(driven, output, HostNames(hosts), Notices(warn), timing)
        if output.confirm:
            tasks.start_soon(keeper.follow_stamps, output.confirm)
        await keeper.follow_fleet(show)


class _Keeper:
    """One task installs files. With a URL to confirm by, another waits for the router to tell each one's stamp."""

    def __init__(self, driven: Driven, output: Output, names: HostNames, notices: Notices, timing: Timing) -> None:
        self._driven, self._output, self._notices, self._timing = driven, output, notices, timing
        self._reloader = Reloader(output.path, output.reload, timing)
        self._host_names, self._departed = names, Departed()
        self._has_resolved = False  # Till then there are no last addresses to bridge an outage of DNS.
        self._rendered: tuple[Snapshot, object, Rendering | InvalidInput] | None = None
        self._installed: Latest[tuple[Rendering, int] | None] = Latest(None)
        """With the roll call that it reflects. None while it is being replaced, and after a failure."""

    async def follow_fleet(self, show: Callable[[Snapshot], None]) -> None:
        shown, has_written = None, False
        while True:
            snapshot, roll_call = self._driven.look()
            if self._driven.is_trusted or not self._reloader.good:
                try:
                    snapshot = await self._update(snapshot, roll_call)
                except InvalidInput as error:
                    if not has_written:
                        raise
                    self._notices.tell("file", f"{error}; the last file stays, and drains wait")
                has_written = True
            if snapshot is not shown:
                show(shown := snapshot)
            await self._driven.wait(self._timing.reload_pause)

    async def _update(self, snapshot: Snapshot, roll_call: int) -> Snapshot:
        """Gives the snapshot that it went by, which is a newer one if it had to wait."""
        rendering, failure = await self._render(snapshot), ""
        if self._host_names.would_leave_out_all and self._reloader.good and not self._has_resolved:
            self._notices.tell("file", "no worker's host name resolves, so the last file stays, and drains wait")
            return snapshot
        self._has_resolved = True
        if self._reloader.was_just_refused(rendering.content):
            return snapshot
        if not self._reloader.has(rendering.content) and await self._reloader.wait_for_turn():
            snapshot, roll_call = self._driven.look()
            rendering = await self._render(snapshot)
        if not self._reloader.has(rendering.content):
            self._installed.set(None)
            failure = await self._reloader.install(rendering.content)
        self._notices.tell("file", failure)
        if not failure and self._installed.value != (rendering, roll_call):
            self._installed.set((rendering, roll_call))
            if not self._output.confirm:
                self._reloader.good = rendering.content
                self._driven.confirm(roll_call, after=self._timing.settle)
        return snapshot

    async def _render(self, snapshot: Snapshot) -> Rendering:
        format = self._output.format
        addresses = await self._host_names.addresses(snapshot) if format.needs_addresses else {}
        self._departed.follow(snapshot)
        inputs = addresses, self._departed.names()
        if not (self._rendered and self._rendered[0] is snapshot and self._rendered[1] == inputs):
            options = replace(self._output.options, addresses=addresses, departed=inputs[1], left_out={})
            try:
                with anyio.fail_after(self._timing.reload_timeout):
                    made = await to_thread.run_sync(format.render, snapshot, options, abandon_on_cancel=True)
                if self._output.confirm and not made.stamp:
                    raise InvalidInput("--confirm needs a template that writes {{ stamp }}")
                self._rendered = snapshot, inputs, made
                self._notices.left_out(options.left_out)
            except InvalidInput as error:
                self._rendered = snapshot, inputs, error
            except TimeoutError:  # Its thread can't be stopped, so the process must end.
                raise RollbookError(f"the file was not rendered within {self._timing.reload_timeout:g} s") from None
        if isinstance(result := self._rendered[2], InvalidInput):
            raise InvalidInput(str(result))
        return result

    async def follow_stamps(self, url: str) -> None:
        """Old processes take connections for a moment after new ones have started, so a stamp must also last."""
        from .stamps import NoListener, loaded_stamp

        told, told_since, agreed_at = ("", ""), math.inf, time.monotonic()
        while True:
            waiting_since = time.monotonic()
            installed = await self._installed.until(bool)
            agreed_at += time.monotonic() - waiting_since  # The command's time doesn't count against the router.
            changes, pause = self._installed.reader(), _POLL
            assert installed
            (content, stamp), roll_call = installed
            try:
                answer, trouble = await loaded_stamp(url, self._timing.call_timeout), ""
            except Unreachable as error:
                is_absent = isinstance(error, NoListener) and self._output.is_sole_way_in
                answer, pause = stamp if is_absent else "", 10 * _POLL  # It will start from this file.
                outcome = "don't wait for it" if is_absent else "wait"
                trouble = f"{error}, so drains {outcome}; start the router, or give --confirm if it runs elsewhere"
            now = time.monotonic()
            if (answer, trouble) != told:
                told, told_since = (answer, trouble), now
            if answer == stamp:
                agreed_at = now
                self._notices.tell("stamp", trouble)
                if now - told_since >= self._timing.settle:
                    self._reloader.good, pause = content, self._timing.reload_pause
                    self._driven.confirm(roll_call)
            elif now - agreed_at >= self._timing.load_timeout and self._installed.value is installed:
                agreed_at = now
                self._notices.tell("stamp", trouble or self._refused(url, content))
            with anyio.move_on_after(pause):
                await changes.next()

    def _refused(self, url: str, content: bytes) -> str:
        cause = f"{url} tells that the router has not loaded the file"
        if not self._output.reload:
            return f"{cause}, so drains wait"
        self._installed.set(None)
        try:
            return self._reloader.refuse(content, cause)
        except InvalidInput as error:
            return f"{cause}, and {error}"
