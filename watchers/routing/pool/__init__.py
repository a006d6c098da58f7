"""One client for each routable worker, and the choice among them."""
