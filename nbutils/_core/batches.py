"""What counts as a batch, and which part of it is meant."""

import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

Key = str | int | Callable[[Any], Any] | None


def is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def as_batches(batches: Any) -> Iterable[Any]:
    """Return something to iterate once; a tensor or an array is a single batch."""
    if is_array(batches):
        return [batches]
    iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    if not iterable or isinstance(batches, str | bytes | Mapping):
        raise TypeError(
            f"batches must be a tensor or an iterable of batches, not {type(batches).__name__}; "
            "put a single batch in a list"
        )
    return batches


def pick(batch: Any, key: Key = None) -> Any:
    """Return the part of `batch` that `key` names; by default the tensor, the inputs or `image`."""
    if callable(key):
        return key(batch)
    if key is None:
        if is_array(batch) or isinstance(batch, numbers.Number | np.generic):
            return batch
        if isinstance(batch, tuple | list) and not hasattr(batch, "image"):
            # A list of plain numbers is values, not (inputs, labels).
            holds_numbers = not batch or isinstance(batch[0], numbers.Number | np.generic)
            return batch if holds_numbers else pick(batch[0])
        key = "image"
    if isinstance(batch, Mapping):
        if key in batch:
            return batch[key]
        raise ValueError(f"the batch has no {key!r}: pass key= with one of {list(batch)}, or a function")
    if isinstance(key, int) and isinstance(batch, tuple | list) and -len(batch) <= key < len(batch):
        return batch[key]
    if isinstance(key, str) and hasattr(batch, key):
        return getattr(batch, key)
    raise TypeError(
        f"cannot find {key!r} in a batch of type {type(batch).__name__}: "
        "pass key= with a name, or a function from a batch to its tensor"
    )


def no_values_error() -> ValueError:
    return ValueError("there are no values: the batches are empty, or a generator that was already used up")
