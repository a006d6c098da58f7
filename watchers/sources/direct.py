"""etcd itself as a source."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rollbook.discovery.etcd import Etcd
from rollbook.discovery.format.keys import Scope

from ..fleet.selector import Selector
from .disk_cache import cached
from .mirror import Mirror
from .narrowed import narrowed
from .publisher import Publisher


class EtcdSource:
    """All views of a connection share one etcd watch, and those of a scope share one mirror."""

    def __init__(self, etcd: Etcd) -> None:
        self._etcd = etcd

    def check(self) -> None:
        self._etcd.check()

    @asynccontextmanager
    async def open_view(self, scope: Scope, where: Selector) -> AsyncIterator[Publisher]:
        async with self.open_mirror(scope) as mirror, narrowed(self._etcd.services, mirror.view, (), where) as view:
            yield view

    @asynccontextmanager
    async def open_mirror(self, scope: Scope) -> AsyncIterator[Mirror]:
        etcd, settings = self._etcd, self._etcd.settings
        source = f"etcd {sorted(settings.addresses)} {settings.key_prefix}"
        async with (
            etcd.services.share(Mirror, etcd, scope) as mirror,
            cached(etcd.services, mirror, settings.caching, source, etcd.timing),
        ):
            if not (etcd.was_reached or mirror.view.has_published):
                await etcd.first_link()
            await mirror.until_usable(settings.timeout)
            yield mirror
