"""Sampling, gathering and splitting, with leading axes of any shape."""

from typing import Any

import torch
from torch import Tensor

from nbutils._core.checks import axis_of, whole_number
from nbutils._core.values import as_float, as_tensor


def batch_multi_choices(probs: Any, num_samples: int, *, generator: torch.Generator | None = None) -> Tensor:
    """Draw with replacement from each distribution: `[..., C]` gives `[..., num_samples]` classes."""
    probs, num_samples = as_tensor(probs, "probs"), whole_number(num_samples, "num_samples", 0)
    if not probs.ndim or not probs.shape[-1]:
        raise ValueError(f"probs must have shape [..., C] with at least one class, not {list(probs.shape)}")
    if not probs.numel() or not num_samples:
        return probs.new_zeros((*probs.shape[:-1], num_samples), dtype=torch.int64)
    rows = as_float(probs).reshape(-1, probs.shape[-1])
    if not (rows.min() >= 0 and rows.max() < torch.inf and rows.amax(1).min() > 0):
        raise ValueError(
            "probs must be finite, not negative, and not all zero; for log-probabilities, pass .exp()"
        )
    draws = torch.multinomial(
        rows.to(generator.device) if generator else rows, num_samples, True, generator=generator
    )
    return draws.view(*probs.shape[:-1], num_samples).to(probs.device)


def gather_expand(data: Any, dim: int, index: Any) -> Tensor:
    """Return `torch.gather` after broadcasting `data` and `index` on the other axes, which copies neither.

    >>> gather_expand(torch.tensor([[10, 20, 30]]), 1, torch.tensor([[2], [0]]))
    tensor([[30],
            [10]])
    """
    data, index = as_tensor(data, "data"), as_tensor(index, "index")
    dim = axis_of(data.shape, dim, "dim")
    if index.is_floating_point() or index.dtype == torch.bool:
        raise TypeError(f"index must hold integers, not {index.dtype}")
    pairs = [pair for axis, pair in enumerate(zip(data.shape, index.shape, strict=False)) if axis != dim]
    if data.ndim != index.ndim or any(a != b and 1 not in (a, b) for a, b in pairs):
        raise ValueError(
            f"data {list(data.shape)} and index {list(index.shape)} must broadcast, except on dim={dim}"
        )
    if index.numel() and not 0 <= int(index.min()) <= int(index.max()) < data.shape[dim]:
        raise ValueError(f"index must lie from 0 to {data.shape[dim] - 1}")
    shape = [b if a == 1 else a for a, b in pairs]
    shape.insert(dim, -1)
    return data.expand(shape).gather(dim, index.to(data.device, torch.int64).expand(shape))


def split_tensors(output: Any, input: Any, chunk_size: int) -> list[tuple[Any, Any]]:
    """Return matching `(output, input)` chunks as views, so that writing to one fills `output`."""
    chunk_size = whole_number(chunk_size, "chunk_size")
    if len(output) != len(input):
        raise ValueError(f"output has {len(output)} rows and input has {len(input)}: they must match")
    return [
        (output[at : at + chunk_size], input[at : at + chunk_size]) for at in range(0, len(input), chunk_size)
    ]
