"""Errors that callers catch. Each message names the cause, and none holds a secret."""


class RollbookError(Exception):
    """The base of every error that rollbook raises on purpose."""


class InvalidInput(RollbookError, ValueError):
    """A card, name, address, setting or file that can't be used. Nothing was written."""


class NamespaceConflict(InvalidInput):
    """An HTTP engine would share a namespace with Dynamo workers."""


class Superseded(RollbookError):
    """A newer process registered the same worker."""


class UnknownWorker(RollbookError, LookupError):
    """No worker goes by that name, id or URL, or more than one does."""


class Closed(RollbookError):
    """A connection, watch or registration was used after its `with` block ended."""


class EtcdError(RollbookError):
    """etcd, or the relay in front of it, did not do what was asked."""


class Unreachable(EtcdError, ConnectionError):
    """No server answered in time. A write that ends this way may have happened."""


class AccessDenied(EtcdError):
    """A wrong password, token or certificate, or a missing permission."""


class TooLarge(EtcdError):
    """A request is above the server's size limit."""


class NoSpace(EtcdError):
    """etcd is over its quota, and refuses writes."""


class Compacted(EtcdError):
    """The revision that was asked for is no longer kept."""


class LeaseNotFound(EtcdError):
    """The lease expired or was revoked."""
