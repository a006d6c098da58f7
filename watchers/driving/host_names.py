"""The addresses that a file gives in place of host names."""

import anyio

from ..fleet.snapshot import Snapshot
from ..outputs.hosts import Hosts
from ..outputs.http_workers import host_name

_PATIENCE = 2.0


class HostNames:
    """A proxy would refuse its whole file for one name that doesn't resolve, and would never look a name up again.

    A name is also looked up when its worker restarts. That holds a change up for at most 2 s.
    """

    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self._known: set[tuple[str | None, str]] = set()  # By host and incarnation.
        self._seen: Snapshot | None = None

    @property
    def would_leave_out_all(self) -> bool:
        return self._hosts.cannot_resolve and all(host for host, _ in self._known)

    async def addresses(self, snapshot: Snapshot) -> dict[str, str]:
        if snapshot is not self._seen:
            older, self._seen = self._known, snapshot
            self._known = {(host_name(each), each.incarnation) for each in snapshot.workers._trie.values()}
            self._hosts.forget({host for host, _ in older if host} - {host for host, _ in self._known})
            if new := {host for host, _ in self._known - older if host}:
                self._hosts.look_up(new)
                with anyio.move_on_after(_PATIENCE):
                    await self._hosts.until_tried()
        self._hosts.changed.clear()
        return {host: found[0] for host, found in self._hosts.addresses.items() if found}
