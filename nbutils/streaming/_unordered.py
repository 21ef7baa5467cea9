"""Reading values whose order does not matter, and counting them into a table."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbutils._core.threads import map_threads, spans
from nbutils._core.values import as_float, as_tensor, block_size, block_slices, is_plain_float, storage_order
from nbutils.streaming._backend import has_kernels


def pieces_of(values: Any, name: str = "values") -> list[Tensor]:
    """Return tensors that hold `values` between them, without expanding a sparse tensor or copying a view."""
    if isinstance(values, Tensor) and values.layout != torch.strided and not values.is_nested:
        stored = values.detach().coalesce() if values.is_sparse else values.detach()
        if not stored.is_mkldnn:
            stored = as_tensor(stored.values(), name)
            return [stored, stored.new_zeros(()).expand(values.numel() - stored.numel())]
    if isinstance(values, np.ndarray) and values.ndim:
        values = values[tuple(slice(None, None, -1 if step < 0 else 1) for step in values.strides)]
    return [as_tensor(values, name)]


def float_blocks(pieces: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield the values as flat float32 or float64 tensors: in place for a kernel, else in small copies."""
    for piece in pieces:
        if piece.numel() == 0:
            continue
        x = piece if piece.is_contiguous() else piece.permute(storage_order(piece))
        if has_kernels(x) and is_plain_float(x):
            yield x.view(-1)
        else:
            for box in block_slices(x.shape, block_size(x)):
                yield as_float(x[box]).contiguous().view(-1)


def tally(
    blocks: Iterable[Tensor],
    size: int,
    with_kernel: Callable[[np.ndarray, np.ndarray], None],
    with_torch: Callable[[Tensor], Tensor],
) -> np.ndarray:
    """Count the values into `size` slots.

    `with_kernel(values, table)` adds to a table; `with_torch(values)` returns the slot of each value.
    """
    idle: list[np.ndarray] = []  # one table for each thread that counts at a time
    on_device: Tensor | None = None

    def count(x: np.ndarray, span: tuple[int, int]) -> None:
        try:
            table = idle.pop()
        except IndexError:
            table = np.zeros(size, np.int64)
        with_kernel(x[span[0] : span[1]], table)
        idle.append(table)

    for block in blocks:
        if has_kernels(block):
            map_threads(partial(count, block.numpy()), spans(len(block), len(block)))
        else:
            counts = torch.bincount(with_torch(block), minlength=size)
            on_device = counts if on_device is None else on_device + counts.to(on_device.device)
    total = idle.pop() if idle else np.zeros(size, np.int64)
    for table in idle if on_device is None else [*idle, on_device.cpu().numpy()]:
        total += table
    return total
