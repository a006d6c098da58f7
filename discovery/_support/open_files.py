"""The limit on open files, which sockets count against. Its usual soft value, 1,024, is too low for a server."""

import resource

# For etcd, probes, logs, secrets and the interpreter, whatever the clients take.
RESERVED_FILES = 64
# macOS calls its hard limit infinite, and refuses a soft one above this.
_WHERE_UNLIMITED = 10_240

INHERITED_LIMIT = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
"""The soft limit that this process started with, which the programs that it launches expect."""


def raise_file_limit() -> None:
    """For commands. A library leaves its host's limits alone."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, _WHERE_UNLIMITED) if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def file_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
