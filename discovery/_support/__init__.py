"""Plumbing that both sides share. It knows nothing of workers."""
