"""What Linux itself shows of an engine on this host: its open connections, and whether it computes."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from anyio import to_thread

from .._support.addresses import is_this_host
from .processes import Process, is_computing, open_files, processes, settings_of

_ESTABLISHED, _CONNECTING, _LISTENING = "01", "03", "0A"
# These hold a container's port on the host, while the kernel forwards most connections past them.
_PORT_HOLDERS = "docker-proxy", "dockerd", "conmon", "crio", "kubelet"


class _Socket(NamedTuple):
    local_port: int
    remote_port: int
    state: str
    file: str


class LocalEngine:
    """The server on one port. Nothing is known of one on another host, in another container or of another user."""

    def __init__(self, host: str, port: int) -> None:
        self._host, self._port = host, port
        self._is_here: bool | None = None
        self._owners: dict[frozenset[str], Process | None] = {}

    async def locate(self) -> bool:
        if self._is_here is None:
            self._is_here = await is_this_host(self._host) and os.path.exists("/proc/net/tcp")
        return self._is_here

    async def connections(self, refused: bool = False) -> int | None:
        """Without the sidecar's own. Idle ones count too, so this is an upper bound of its HTTP requests.

        Unless the port has just `refused` a connection, one that nothing here listens on is forwarded elsewhere.
        """
        if not await self.locate():
            return None
        count = await to_thread.run_sync(self._count, refused)
        # A table that changes while it is read can lose a row.
        return await to_thread.run_sync(self._count, refused) if count == 0 else count

    async def is_computing(self) -> bool:
        def look() -> bool:
            owner = self._owner(self._sockets())
            return owner is not None and owner.pid != os.getpid() and is_computing(owner.pid)

        return await self.locate() and await to_thread.run_sync(look)

    async def settings(self, program: str) -> tuple[list[str], dict[str, str]] | None:
        """The arguments and environment of the server, if it is that program."""

        def look() -> tuple[list[str], dict[str, str]] | None:
            owner = self._owner(self._sockets())
            return settings_of(owner.pid) if owner and owner.name == program else None

        return await to_thread.run_sync(look) if await self.locate() else None

    def _count(self, refused: bool) -> int | None:
        sockets = self._sockets()
        if not refused and self._owner(sockets) is None:
            return None
        own = set() if refused else set(open_files(os.getpid()))  # Ours don't outlast the port.
        own_ports = {each.local_port for each in sockets if each.file in own and each.remote_port == self._port}
        return sum(
            each.local_port == self._port and each.remote_port not in own_ports
            for each in sockets
            if each.state in (_ESTABLISHED, _CONNECTING)
        )

    def _sockets(self) -> list[_Socket]:
        return [each for each in _all_sockets() if self._port in (each.local_port, each.remote_port)]

    def _owner(self, sockets: list[_Socket]) -> Process | None:
        listeners = frozenset(each.file for each in sockets if each.state == _LISTENING)
        if listeners and listeners not in self._owners:
            holders = (each for each in processes() if not listeners.isdisjoint(open_files(each.pid)))
            owner = next(holders, None)
            self._owners = {listeners: owner if owner and owner.name not in _PORT_HOLDERS else None}
        return self._owners.get(listeners)


def _all_sockets() -> Iterator[_Socket]:
    for table in filter(Path.exists, (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))):
        for line in table.read_text().splitlines()[1:]:
            _, local, remote, state, *rest = line.split()
            yield _Socket(int(local[-4:], 16), int(remote[-4:], 16), state, f"socket:[{rest[5]}]")
