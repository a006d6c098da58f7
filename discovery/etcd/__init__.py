"""A small etcd v3 client. It knows nothing of models."""

from .connection import Etcd, connect
from .link import Link
from .settings import Credentials, Settings

__all__ = ["Credentials", "Etcd", "Link", "Settings", "connect"]
