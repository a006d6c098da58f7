"""Keeping another program's router current, by a file or by its API, and answering drains for it."""
