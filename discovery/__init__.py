"""The write side: model cards, and registering workers in etcd."""

from .errors import AccessDenied, Closed, EtcdError, InvalidInput, RollbookError, Superseded, UnknownWorker, Unreachable
from .etcd import Credentials, Etcd, connect
from .format.cards import ModelCard, RuntimeConfig
from .format.membership import Membership, Parallel
from .registrar.registration import Registration, register

__all__ = [
    "AccessDenied",
    "Closed",
    "Credentials",
    "Etcd",
    "EtcdError",
    "InvalidInput",
    "Membership",
    "ModelCard",
    "Parallel",
    "Registration",
    "RollbookError",
    "RuntimeConfig",
    "Superseded",
    "UnknownWorker",
    "Unreachable",
    "connect",
    "register",
]
