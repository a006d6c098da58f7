"""The same interface for blocking programs."""

from .blocking import Connection, Registration, Watch, connect, connect_relay, register, watch

__all__ = ["Connection", "Registration", "Watch", "connect", "connect_relay", "register", "watch"]
