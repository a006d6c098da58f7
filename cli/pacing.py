"""Showing progress no faster than a person reads it."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar

_PAUSE = 0.25


class _News(Protocol):
    @property
    def worker(self) -> str: ...


N = TypeVar("N", bound=_News)


@contextmanager
def paced(show: Callable[[N], None], can_wait: Callable[[N], bool]) -> Iterator[Callable[[N], None]]:
    """News that can wait is shown after a moment, unless newer news of its worker has replaced it."""
    waiting: dict[str, N] = {}

    def show_waiting(worker: str) -> None:
        if worker in waiting:
            show(waiting.pop(worker))

    def take(news: N) -> None:
        if waiting.pop(news.worker, None) is None and can_wait(news):
            asyncio.get_running_loop().call_later(_PAUSE, show_waiting, news.worker)
        if can_wait(news):
            waiting[news.worker] = news
        else:
            show(news)

    try:
        yield take
    finally:
        waiting.clear()
