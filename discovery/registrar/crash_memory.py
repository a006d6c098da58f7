"""A worker's memory of its engine's last crash, so that the cause outlasts the sidecar."""

import asyncio
import dataclasses
import math
import time
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlsplit

from msgspec.structs import replace

from ..errors import EtcdError, InvalidInput
from ..etcd import Link
from ..format.keys import MAX_MODEL_NAME
from ..format.membership import group_name
from ..format.records import FORMAT, LastWords, Lifecycle, own_record, read_lifecycle
from .desired import Desired
from .worker_keys import WorkerKeys

LASTS = 3600
# A crash loop that changes its port changes its id too. It may leave as many as a host has engines.
_MOST_ON_A_HOST = 8


class CrashMemory:
    """Keeps a worker's last words in its lifecycle for an hour, whichever process holds the id.

    A worker that signs off without having been ready since leaves them under its lifecycle's key, on a lease that
    nobody renews. The next holder of the id takes them over and revokes that lease, so a crash loop has one record.
    """

    def __init__(self, keys: WorkerKeys, expired: Callable[[], None]) -> None:
        self._keys, self._expired = keys, expired
        self._born = time.time()
        self._words: LastWords | None = None
        self._crashed = ""  # The incarnation.
        self._has_recovered = self._has_looked = False
        self._old_lease = 0
        self._expiry: asyncio.TimerHandle | None = None

    def catch_up(self) -> None:
        """Call it after each read of the keys."""
        if not self._has_looked:
            keys, self._has_looked = self._keys, True
            if left := keys.left_behind:
                self._old_lease = keys.stored[keys.lifecycle_key].lease
            self._keep(left or (keys.lifecycle.last_words if keys.lifecycle else None))

    def note(self, desired: Desired, exit_status: int | None) -> None:
        """An engine that crashes while it loads has no card, but may have had one before."""
        before, card = self._words or LastWords(crashes=0), desired.card
        self._crashed, self._has_recovered = desired.lifecycle.incarnation, False
        self._keep(
            LastWords(
                exit_status=exit_status,
                time=round(time.time(), 3),
                crashes=before.crashes + 1,
                model=card.name[:MAX_MODEL_NAME] if card else before.model,
                role=(card.worker_type or "aggregated") if card else before.role,
                url=desired.lifecycle.url,
                group=group_name(desired.name, desired.lifecycle.group) if desired.lifecycle.group else "",
            )
        )

    def shown(self, desired: Desired) -> Desired:
        if self._words is None:
            return desired
        return dataclasses.replace(desired, lifecycle=replace(desired.lifecycle, last_words=self._words))

    async def stored(self, link: Link, desired: Desired) -> None:
        """Call it after each write."""
        self._has_recovered |= desired.lifecycle.state == "ready" and desired.lifecycle.incarnation != self._crashed
        if self._old_lease:
            lease, self._old_lease = self._old_lease, 0
            with suppress(EtcdError):
                await link.revoke(lease)

    async def leave(self, link: Link, lease: int) -> None:
        """Put the last words in place of the worker's keys, if it has any to leave and the keys are the lease's."""
        words = self._words
        self._keep(None)
        if words is None or self._has_recovered:
            return
        # With no URL and no group, release 0.1.0 takes it for no other worker's address or rank.
        record = Lifecycle(format=FORMAT, state="gone", reason=str(words), since=words.time, last_words=words)
        own = (await link.grant(math.ceil(_time_left(words)) or 1)).id
        if await self._keys.leave_behind(link, lease, own_record(record), own):
            await self._drop_forerunners(link, urlsplit(words.url).hostname)
        else:
            await link.revoke(own)

    async def _drop_forerunners(self, link: Link, host: str | None) -> None:
        earlier = []
        for kv in (await self._keys.endpoint_lifecycles(link)).kvs:
            with suppress(InvalidInput, ValueError):
                words = read_lifecycle(kv.value).left_behind
                if words and words.time < self._born and urlsplit(words.url).hostname == host:
                    earlier.append((words.time, kv.lease))
        for _, lease in sorted(earlier)[: 1 - _MOST_ON_A_HOST]:
            await link.revoke(lease)

    def _keep(self, words: LastWords | None) -> None:
        def forget() -> None:
            self._words = None
            self._expired()

        if self._expiry:
            self._expiry.cancel()
        self._words = words
        self._expiry = asyncio.get_running_loop().call_later(_time_left(words), forget) if words else None


def _time_left(words: LastWords) -> float:
    return min(LASTS, max(0, words.time + LASTS - time.time()))
