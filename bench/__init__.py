"""Measurements beside peers and floors. `python -m bench [SUITE...]` runs them; run nothing else meanwhile."""
