"""Numba kernels. Import these inside a function: loading Numba takes a second and 100 MiB."""

import importlib


def load_all() -> None:
    """Compile every kernel, or load it from the cache, by running it on a few values."""
    for name in ("moments", "summary", "bins", "digits"):
        module = importlib.import_module(f"{__name__}.{name}")
        for dtype in ("float32", "float64"):
            module.exercise(dtype)
