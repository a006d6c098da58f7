"""Coordination inside a group: a rendezvous, a barrier, and channels from a leader to its ranks."""

from .channel import Channel
from .exchange import Message
from .peers import RankLost, RankTimeout
from .session import Address, Ranks, join_ranks
from .stream import MAX_PAYLOAD_BYTES

__all__ = ["MAX_PAYLOAD_BYTES", "Address", "Channel", "Message", "RankLost", "RankTimeout", "Ranks", "join_ranks"]
