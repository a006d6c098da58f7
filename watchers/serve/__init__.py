"""`rollbook serve`: the gRPC service, the feeds and the page, as views of one snapshot."""

from .access import Access
from .server import Serving, serve

__all__ = ["Access", "Serving", "serve"]
