"""This process's limits and its allocator, for experiments on them."""

import ctypes
import sys

from nbutils.memory._limits import cgroup_limits, resource_limits

_M_MMAP_THRESHOLD = -3


def room_under_each_limit() -> dict[str, int | None]:
    """Return the bytes that the cgroup and the resource limits leave; None where there is no limit."""
    kinds = {"the cgroup allows": cgroup_limits(), "the rlimits allow": resource_limits()}
    return {kind: min((limit.available for limit in limits), default=None) for kind, limits in kinds.items()}


def return_freed_memory_at_once() -> None:
    """Make glibc unmap each large block when it is freed. This lasts, so call it in the sandbox only."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, 2**17)
