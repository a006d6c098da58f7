"""One client's side of the protocol: what to send it next, and what it has applied. It does no I/O."""

import itertools
from collections.abc import Iterator, Set
from dataclasses import dataclass, field

from ...outputs.xds import xds_pb2 as pb
from ...outputs.xds.resources import CLUSTERS, ENDPOINTS, LISTENERS, ROUTES
from ...outputs.xds.table import Table


@dataclass
class _Topic:
    """The state of one type of resource."""

    is_asked_for: bool = False
    names: Set[str] = frozenset()
    sent: bytes | None = None
    nonce: str = ""
    """Of the response that awaits an answer."""
    carried: Set[str] = field(default_factory=set)
    """The endpoints in that response."""
    promised: int = 0
    """The roll call that it reflects."""
    applied: int = 0
    is_resting: bool = False
    """After a NACK, until the next `note`."""
    complaint: str = ""


class AdsExchange:
    """At most one response of each type is under way, so a slow client gets merged changes and holds no queue.

    Only endpoints that changed are sent. Clusters go before their endpoints, and before the routes that list them.
    A roll call counts as applied once the client has ACKed clusters and endpoints that are at least as new.
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        self._topics = {type_url: _Topic() for type_url in (LISTENERS, CLUSTERS, ENDPOINTS, ROUTES)}
        self._is_envoy = table.audience.kind == "envoy"
        self._held: Set[str] = frozenset()  # The endpoints that the client has, or is about to ask for.
        self._due: set[str] = set()
        self._nonces = map(str, itertools.count(1))

    @property
    def applied(self) -> int:
        return min(self._topics[CLUSTERS].applied, self._topics[ENDPOINTS].applied)

    def note(self, changed: Set[str]) -> None:
        """The table has been published, with news for these keys."""
        self._due.update(key for key in changed if key in self._held)
        for topic in self._topics.values():
            topic.is_resting = False

    def hear(self, request: pb.DiscoveryRequest) -> str:
        """Gives the client's complaint, if it is a NACK and the first since an ACK."""
        if (topic := self._topics.get(request.type_url)) is None:
            return ""
        is_answer = topic.nonce and request.response_nonce == topic.nonce
        is_news = is_answer and not topic.complaint
        if is_answer and request.HasField("error_detail"):
            topic.complaint = request.error_detail.message or "it gave no reason"
            topic.nonce, topic.sent, topic.is_resting = "", None, True
            self._due |= topic.carried & self._held
        elif is_answer:
            topic.nonce, topic.complaint, topic.applied = "", "", topic.promised
        self._subscribe(topic, frozenset(request.resource_names))
        return topic.complaint if is_news else ""

    def responses(self, version: str, roll_call: int) -> Iterator[bytes]:
        """All that can be sent now. The table must reflect `roll_call`, and stay as it is meanwhile."""
        for type_url, topic in self._topics.items():
            if topic.nonce or topic.is_resting or (type_url == ROUTES and self._topics[CLUSTERS].nonce):
                continue
            body = self._endpoints(topic) if type_url == ENDPOINTS else self._whole(type_url, topic)
            lags = self._due if type_url == ENDPOINTS else self._is_envoy and not topic.is_asked_for
            topic.promised = topic.applied if lags else roll_call
            if body is None:
                topic.applied = topic.promised
            else:
                topic.nonce = next(self._nonces)
                head = pb.DiscoveryResponse(version_info=version, type_url=type_url, nonce=topic.nonce)
                yield head.SerializeToString() + body

    def _subscribe(self, topic: _Topic, names: Set[str]) -> None:
        topic.is_asked_for = True
        if names == topic.names:
            return
        if topic is self._topics[ENDPOINTS]:
            if not self._is_envoy:
                self._hold(names)
            self._due |= (names - topic.names) & self._held
        if not names:  # A client doesn't answer a response of a type that it has lost all interest in.
            topic.nonce = ""
        topic.names, topic.sent = names, None

    def _hold(self, keys: Set[str]) -> None:
        self._due = {key for key in keys if key in self._due or key not in self._held}
        self._held = keys

    def _endpoints(self, topic: _Topic) -> bytes | None:
        topic.carried = {key for key in self._due if key in topic.names}
        self._due -= topic.carried
        return b"".join(map(self._table.endpoints, topic.carried)) or None

    def _whole(self, type_url: str, topic: _Topic) -> bytes | None:
        if not (topic.is_asked_for and (self._is_envoy or (topic.names and topic.sent is None))):
            return None
        if (body := self._table.whole(type_url, topic.names)) == topic.sent:
            return None
        if self._is_envoy and type_url == CLUSTERS:
            self._hold(self._table.keys)
        topic.sent = body
        return body
