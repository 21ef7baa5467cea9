"""Timing rivals side by side."""

import importlib.metadata
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import psutil
import torch

from nbutils._core.sizes import format_size


def seconds_of(function: Callable[[], Any]) -> float:
    _synchronise()
    start = time.perf_counter()
    function()
    _synchronise()
    return time.perf_counter() - start


def _synchronise() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def race(rivals: Mapping[str, Callable[[], Any]], rounds: int = 3, seconds: float = 0.15) -> dict[str, float]:
    """Return each rival's median time for a warm call.

    They take turns, so that a slow spell of the machine hits them all. A turn repeats the call for
    `seconds`, and its first call is dropped if others follow, since the last rival's threads still spin.
    """
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, function in rivals.items():
            end, turn = time.perf_counter() + seconds, [seconds_of(function)]
            while time.perf_counter() < end:
                turn.append(seconds_of(function))
            samples[name] += turn[1:] or turn
    return {name: statistics.median(times) for name, times in samples.items()}


def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def hardware(device: str) -> dict[str, str]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "processor": names[0] if names else platform.processor() or platform.machine(),
        "threads": str(torch.get_num_threads()),
        "memory": format_size(psutil.virtual_memory().total),
        "device": torch.cuda.get_device_name(device) if device.startswith("cuda") else device,
        "python": platform.python_version(),
    }
