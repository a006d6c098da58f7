"""The page. The server filters, sorts and cuts what it shows, and the browser only draws that."""

from .routes import VIEW_PATH, page_routes

__all__ = ["VIEW_PATH", "page_routes"]
