"""A worker's part in the upkeep of its mark, where its role lets it write marks."""

import time

import anyio

from .._support.latest import Latest
from .._support.telemetry import log
from ..errors import AccessDenied, RollbookError
from ..etcd import Etcd
from ..format.holds import upkeep_due
from .marks import tend_mark
from .reconciler import Report


async def tend_own_mark(etcd: Etcd, name: str, report: Latest[Report]) -> None:
    reports = report.reader()
    while True:
        if (wait := upkeep_due(report.value.mark) - time.time()) <= 0:
            try:
                await tend_mark(etcd, name)
            except AccessDenied:
                log.info("the etcd role of %s may not write its mark, so `rollbook serve` has to keep that up", name)
                return
            except RollbookError as error:
                log.debug("the mark of %s can't be kept up: %s", name, error)
            wait = etcd.timing.longest_backoff
        with anyio.move_on_after(wait):
            await reports.next()
