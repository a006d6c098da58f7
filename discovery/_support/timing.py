"""A connection's time-outs, in one value that tests can replace."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Timing:
    """In seconds. The defaults are the ones that the manual states."""

    heartbeat: float = 1.5
    """Between two proofs that a watch's link is alive, and between two messages of a relay."""
    ping_timeout: float = 2.5
    """With the heartbeat, a frozen link is noticed within 4 s."""
    call_timeout: float = 5.0
    longest_lag: float = 5.0
    """A view that etcd has not confirmed for this long is stale."""
    longest_backoff: float = 1.0
    pause_when_denied: float = 5.0
    """A login costs the server about 100 ms, so one that was refused is retried slowly."""
    wipe_grace: float = 15.0
    """For the workers that etcd has lost, to return."""
    audit_interval: float = 60.0
    reconnect_grace: float = 1.0
    """A registration's change waits this long for a new link, before it is left to the background."""
    sign_off_timeout: float = 1.5
    cache_wait: float = 1.0
    """For a silent source, before a watch starts from the disk cache."""
    cache_pause: float = 1.0
    """The least time between two writes of that cache."""
    blind_wait: float = 7.5
    """In place of the frontends' reports. A default Traefik polls every 5 s, and may put a change off for 2."""
    second_poll: float = 15.0
    """One that has asked for a routing feed, and doesn't ask again within this time, is no proxy."""
    settle: float = 0.5
    """For a router that doesn't report, to apply what it was sent."""
    after_ack: float = 0.05
    """For the requests that an xDS client routed just before its ACK, to reach their engines."""
    reload_pause: float = 1.0
    """The least time between two reloads of a router, and between two looks at one that is in order."""
    reload_timeout: float = 30.0
    """For a file to be rendered, and for a reload command to end."""
    load_timeout: float = 10.0
    """A router that still tells another stamp this long after a reload has refused the file."""
    rank_silence: float = 10.0
    """A rank whose heartbeats have not been heard for this long is lost."""

    @property
    def longest_silence(self) -> float:
        """After this, a relay counts as frozen."""
        return self.heartbeat + self.ping_timeout

    @property
    def longest_return(self) -> float:
        """A running worker has registered again this long after etcd is back."""
        return self.longest_silence + self.longest_backoff


DEFAULT_TIMING = Timing()
