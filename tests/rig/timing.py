"""Time-outs for tests that wait for one to run out. They still leave room for a busy machine."""

from rollbook.discovery._support.timing import Timing

QUICK = Timing(heartbeat=0.2, ping_timeout=1.2, longest_lag=2, longest_backoff=0.1, pause_when_denied=0.5)
