"""What `watch` needs of wherever a fleet comes from."""

from contextlib import AbstractAsyncContextManager
from typing import Protocol, runtime_checkable

from rollbook.discovery.format.keys import Scope

from ..fleet.selector import Selector
from .publisher import Publisher


@runtime_checkable
class Source(Protocol):
    """etcd, a relay, or anything that wraps one.

    Within one history of etcd, the snapshots of one view never return to an older revision.
    """

    def check(self) -> None:
        """Raise if it can't be used here and now: it is closed, or belongs to another process or event loop."""

    def open_view(self, scope: Scope, where: Selector) -> AbstractAsyncContextManager[Publisher]:
        """The scope's matching entries, kept current for the block. It is entered once a whole list is in."""
