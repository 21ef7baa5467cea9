"""Argument checks whose errors name the argument."""

import numbers
from typing import Any


def whole_number(value: Any, name: str, minimum: int | None = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if minimum is not None and value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    return int(value)


def real_number(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return float(value)


def axis_of(shape: tuple[int, ...], dim: Any, name: str) -> int:
    if not -len(shape) <= whole_number(dim, name, None) < len(shape):
        raise ValueError(f"a tensor of shape {list(shape)} has no {name}={dim}")
    return int(dim) % len(shape)
