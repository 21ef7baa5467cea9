"""Runs GIL-free kernels on torch's thread count.

Numba's own thread pools are unsafe either after a fork or when called from several threads, and a
DataLoader does both.
"""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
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
    results: list[Future[R]] = [Future() for _ in tasks]
    # Tasks leave the queue as they run, so a helper that starts late keeps no tensor alive.
    pending = deque(zip(results, (partial(function, task) for task in tasks), strict=True))

    def work() -> None:
        with contextlib.suppress(IndexError):
            while True:
                _settle(*pending.popleft())

    # No thread starts next to a memory cap or during shutdown; this one then does all the work.
    with contextlib.suppress(RuntimeError):
        for _ in range(min(len(tasks), torch.get_num_threads()) - 1):
            _pool().submit(work)
    work()
    return [result.result() for result in results]


def _settle(result: Future[R], call: Callable[[], R]) -> None:
    try:
        result.set_result(call())
    except Exception as error:
        result.set_exception(error)
