"""What memory is available, what was used, what an OOM looks like, and a sandbox to have one in."""

from nbutils._core.sizes import format_size, parse_size
from nbutils.memory._batch_size import find_batch_size
from nbutils.memory._errors import is_oom, should_reduce_batch_size
from nbutils.memory._info import MemoryInfo, available_memory, free_memory, memory_info, probe_memory
from nbutils.memory._map_batches import map_batches
from nbutils.memory._sandbox.capped import Outcome, run_capped
from nbutils.memory._tracking import MemoryUsage, track_memory

__all__ = [
    "MemoryInfo",
    "MemoryUsage",
    "Outcome",
    "available_memory",
    "find_batch_size",
    "format_size",
    "free_memory",
    "is_oom",
    "map_batches",
    "memory_info",
    "parse_size",
    "probe_memory",
    "run_capped",
    "should_reduce_batch_size",
    "track_memory",
]
