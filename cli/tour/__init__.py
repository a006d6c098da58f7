"""The part of `demo` that sends real requests."""
