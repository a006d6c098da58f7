"""How many clients the server takes. It refuses one before it would run out of open files."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from rollbook.discovery._support.open_files import RESERVED_FILES, file_limit
from rollbook.discovery.errors import InvalidInput, RollbookError

# Connections beyond the admitted ones, for probes and for telling a client that it is refused.
_SPARE = 32
_HTTP_SHARE = 8


class Busy(RollbookError):
    """The server has as many subscribers as it may."""


class Admission:
    """Counts streams and requests, and shares the open files out between gRPC's connections and HTTP's."""

    def __init__(self, max_subscribers: int, has_http: bool) -> None:
        self.subscribers = 0
        self.max_subscribers = max_subscribers
        files = file_limit() - RESERVED_FILES
        if files < 4 * _SPARE:
            raise InvalidInput(f"the limit of {file_limit()} open files is too low to serve; raise it with ulimit -n")
        for_http = max(2 * _SPARE, files // _HTTP_SHARE) if has_http else 0
        self.grpc, self.http = Port(self, files - for_http), Port(self, for_http)


class Port:
    """The gRPC or the HTTP side, with its share of the connections."""

    def __init__(self, admission: Admission, max_connections: int) -> None:
        self.max_connections = max_connections
        self.is_short_of_files = max_connections < admission.max_subscribers
        self._admission = admission
        self._peers = Counter[object]()

    @contextmanager
    def admitted(self, peer: object) -> Iterator[None]:
        """Counts one stream or request, on the connection that `peer` names."""
        admission, peers = self._admission, self._peers
        if admission.subscribers >= admission.max_subscribers:
            raise Busy(f"this server has reached its limit of {admission.max_subscribers} subscribers")
        if peer not in peers and len(peers) >= self.max_connections - _SPARE:
            raise Busy(f"this server's limit of {file_limit()} open files allows no more connections")
        admission.subscribers += 1
        peers[peer] += 1
        try:
            yield
        finally:
            admission.subscribers -= 1
            peers[peer] -= 1
            if not peers[peer]:
                del peers[peer]
