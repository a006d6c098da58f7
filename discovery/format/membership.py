"""A worker's place in a group: one model spread over several nodes or ranks."""

import math
import re
from collections.abc import Mapping

from msgspec import Struct

from ..errors import InvalidInput
from .cards import U32, U64
from .frozen import NOTHING, freeze

MAX_GROUP_SIZE = 4096
_NAME = re.compile(r"[\w.-]{1,253}", re.ASCII)


class Parallel(Struct, frozen=True, kw_only=True, gc=False):
    """How a model is split: data, tensor, pipeline, prefill-context and expert parallelism."""

    dp: U32 = 1
    tp: U32 = 1
    pp: U32 = 1
    pcp: U32 = 1
    ep: U32 = 1
    devices_per_node: U32 | None = None

    def __post_init__(self) -> None:
        if min(self.dp, self.tp, self.pp, self.pcp, self.ep) < 1 or self.devices_per_node == 0:
            raise InvalidInput("each size of a parallel config must be at least 1")
        if self.ep not in (1, self.world_size):
            raise InvalidInput(f"ep is {self.ep}; it must be 1 or the world size, {self.world_size}")

    @property
    def world_size(self) -> int:
        return self.dp * self.pcp * self.tp * self.pp

    @property
    def members(self) -> int:
        """One for each node if the devices per node are given, else one for each data-parallel rank."""
        return math.ceil(self.world_size / self.devices_per_node) if self.devices_per_node else self.dp


class Membership(Struct, frozen=True, omit_defaults=True, gc=False):
    """Give either `size` or `parallel`. All members of a group register on one endpoint."""

    name: str
    rank: U32
    size: U32 | None = None
    parallel: Parallel | None = None
    launch: U64 = 0
    """Members of the highest launch count, such as the newest job id; the others are left over."""
    headless: bool = False
    """Counts towards the group's readiness, and takes no traffic."""
    contact: Mapping[str, str] = NOTHING
    """What the other members need to reach this one."""

    def __post_init__(self) -> None:
        if self.contact is not NOTHING:
            freeze(self, "contact")
        if not _NAME.fullmatch(self.name):
            raise InvalidInput(f"the group name {self.name!r} must be made of letters, digits, ., - and _")
        if self.parallel and self.size not in (None, self.parallel.members):
            raise InvalidInput(f"size is {self.size}, but the parallel config has {self.parallel.members} members")
        if not 1 <= (size := self.expected) <= MAX_GROUP_SIZE:
            raise InvalidInput(f"a group needs a size of 1 to {MAX_GROUP_SIZE}, or a parallel config")
        if not 0 <= self.rank < size:
            raise InvalidInput(f"rank is {self.rank}; in a group of {size} it is 0 to {size - 1}")
        if self.launch >> 64:
            raise InvalidInput("launch must fit in 64 bits")

    @property
    def expected(self) -> int:
        """How many members make the group whole."""
        return self.parallel.members if self.parallel else self.size or 0


def group_name(worker_name: str, membership: Membership) -> str:
    return f"{worker_name.rpartition('/')[0]}:{membership.name}"
