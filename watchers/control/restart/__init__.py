"""The rolling restart."""
