"""Runs GIL-free kernels on torch's thread count.

Numba's own thread pools are unsafe either after a fork or when called from several threads, and a
DataLoader does both.
"""

import contextlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")

# Below this many values, waking a thread costs more than it saves.
_MIN_VALUES_PER_TASK = 2**18


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(2, os.cpu_count() or 1), thread_name_prefix="nbutils")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def spans(length: int, values: int, per_thread: int = 2) -> list[tuple[int, int]]:
    """Cut `range(length)`, which stands for `values` values, into tasks for `map_threads`."""
    threads = torch.get_num_threads()
    tasks = max(1, min(length, values // _MIN_VALUES_PER_TASK, threads * per_thread if threads > 1 else 1))
    return list(pairwise(length * task // tasks for task in range(tasks + 1)))


def map_threads(function: Callable[[T], R], tasks: Sequence[T]) -> list[R]:
    """Return `function` of each task, in order. A free thread takes the next task, so none waits long."""
    if len(tasks) == 1:
        return [function(tasks[0])]
    results: dict[int, R] = {}
    pending = iter(range(len(tasks)))

    def work() -> None:
        for index in pending:
            results[index] = function(tasks[index])

    helpers = []
    # No thread starts next to a memory cap or during shutdown; this one then does all the work.
    with contextlib.suppress(RuntimeError):
        for _ in range(min(len(tasks), torch.get_num_threads()) - 1):
            helpers.append(_pool().submit(work))
    work()
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    # A helper whose submission failed may have been run by another thread, unseen.
    return [results[index] if index in results else function(task) for index, task in enumerate(tasks)]
