"""Coordination inside a group: a rendezvous, a barrier, and channels from a leader to its ranks."""

from .channel import MAX_PAYLOAD_BYTES, Channel, Message
from .peers import RankLost, RankTimeout
from .session import Address, Ranks, join_ranks

__all__ = ["MAX_PAYLOAD_BYTES", "Address", "Channel", "Message", "RankLost", "RankTimeout", "Ranks", "join_ranks"]
