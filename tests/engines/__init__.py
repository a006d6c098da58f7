"""The sidecar beside real engines."""
