"""Rows side by side in one block of memory, so that the bytes counted are the bytes used."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from nbutils._core.sizes import MiB
from nbutils._core.values import as_integers
from nbutils.logs._columns import Column, Columns, Schema
from nbutils.logs._padding import Padding

_KEY_BYTES = 16
_CHUNK_BYTES = 2**18
# From this size a row is copied on its own, straight to its place.
_LARGE_ROW = 2**15

_Part = tuple[str, str]


def _places(schema: Schema) -> tuple[dict[_Part, tuple[int, torch.dtype, tuple[int, ...]]], int]:
    """Return where each part lies in a row, and the row's size. Wide types go first, so all are aligned."""
    parts: list[tuple[_Part, torch.dtype, tuple[int, ...]]] = []
    for name, spec in schema.items():
        parts.append(((name, "values"), spec.dtype, spec.shape))
        parts += [((name, "lengths"), torch.int32, ())] * spec.ragged
        parts += [((name, "present"), torch.bool, ())] * spec.masked
    places, offset = {}, _KEY_BYTES
    for part, dtype, shape in sorted(parts, key=lambda part: -part[1].itemsize):
        places[part] = offset, dtype, shape
        offset += dtype.itemsize * math.prod(shape)
    return places, -(-offset // 8) * 8


def row_bytes(schema: Schema) -> int:
    return _places(schema)[1]


class Store:
    """Slots 0 to `size` hold rows, in no order. Each begins with a key, for its owner's use."""

    def __init__(self, limit: int, padding: Padding) -> None:
        self.size = 0
        self.schema: Schema = {}
        self._limit, self._padding = limit, padding
        self._places, self.row_bytes = _places({})
        self._memory = np.empty(0, np.uint8)

    def reserve(self, needed: int) -> None:
        """Make room for `needed` bytes. A page costs nothing until written, so this takes the whole limit."""
        if needed <= len(self._memory):
            return
        try:
            memory = np.empty(self._limit if needed > MiB else min(MiB, self._limit), np.uint8)
        except (MemoryError, ValueError):  # a limit beyond the machine
            memory = np.empty(min(2 * needed, self._limit), np.uint8)
        used = self.size * self.row_bytes
        memory[:used] = self._memory[:used]
        self._memory = memory

    def _table(self) -> np.ndarray:
        slots = len(self._memory) // self.row_bytes
        return self._memory[: slots * self.row_bytes].reshape(slots, self.row_bytes)

    @property
    def keys(self) -> np.ndarray:
        return self._table()[:, :_KEY_BYTES].view(np.complex128)[:, 0]

    def _view(self, table: Tensor, name: str, part: str) -> Tensor:
        offset, dtype, shape = self._places[name, part]
        if not len(table) or not math.prod(shape):
            return torch.empty((len(table), *shape), dtype=dtype, device="cpu")
        return table[:, offset : offset + dtype.itemsize * math.prod(shape)].view(dtype).view(-1, *shape)

    def chunks(self) -> Iterator[np.ndarray]:
        """Yield all the slots, few enough at a time that a copy of their rows is small."""
        step = max(1, _CHUNK_BYTES // self.row_bytes)
        return (np.arange(start, min(start + step, self.size)) for start in range(0, self.size, step))

    def read(self, slots: np.ndarray, names: Iterable[str] | None = None) -> Columns:
        """Return a copy of the rows in `slots`."""
        table, index, columns = torch.from_numpy(self._table()), torch.from_numpy(slots), {}

        def part(name: str, which: str) -> Tensor:
            view = self._view(table, name, which)
            return as_integers(view)[index].view(view.dtype)

        for name in self.schema if names is None else names:
            spec = self.schema[name]
            lengths = part(name, "lengths").long() if spec.ragged else None
            present = part(name, "present") if spec.masked else None
            columns[name] = Column(part(name, "values"), lengths, present, spec.text)
        return columns

    def write(self, slots: np.ndarray, columns: Columns, rows: np.ndarray) -> None:
        """Copy `rows` of `columns`, and nothing else of them, into `slots`."""
        table, target, source = map(torch.from_numpy, (self._table(), slots, rows))
        for name, spec in self.schema.items():
            column, view = columns.get(name), self._view(table, name, "values")
            width = column.values.shape[1] if column and spec.shape else 0
            if column is None or (spec.shape and width < spec.shape[0]):
                padding = 0 if spec.text else as_integers(self._padding.value(name, spec.dtype)).item()
                as_integers(view[:, width:] if spec.shape else view)[target] = padding
            if column:
                _copy(view[:, :width] if spec.shape else view, target, column.values, source)
            if spec.ragged:
                lengths = column.lengths[source].int() if column and column.lengths is not None else width
                if column and column.present is not None:
                    lengths = column.present[source].int() * lengths
                self._view(table, name, "lengths")[target] = lengths
            if spec.masked:
                present = column.present[source] if column and column.present is not None else bool(column)
                self._view(table, name, "present")[target] = present

    def widen(self, schema: Schema) -> None:
        """Give every row the larger `schema`, in place. Starting from the end, none is overwritten unread."""
        old = Store(self._limit, self._padding)
        vars(old).update(vars(self))
        self.schema, (self._places, self.row_bytes) = schema, _places(schema)
        step = max(1, _CHUNK_BYTES // self.row_bytes)
        for stop in range(self.size, 0, -step):
            slots = np.arange(max(0, stop - step), stop)
            keys, columns = old.keys[slots], old.read(slots)
            self.keys[slots] = keys
            self.write(slots, columns, np.arange(len(slots)))

    def compact(self, vacant: complex) -> None:
        """Close the gaps left by rows whose key is `vacant`."""
        table, kept = self._table(), 0
        for slots in self.chunks():
            alive = slots[self.keys[slots] != vacant]
            if len(alive) and alive[-1] != kept + len(alive) - 1:
                table[kept : kept + len(alive)] = table[alive]
            kept += len(alive)
        self.size = kept


def _copy(view: Tensor, slots: Tensor, values: Tensor, rows: Tensor) -> None:
    view, values = as_integers(view), as_integers(values)
    size = math.prod(values.shape[1:]) * values.element_size()
    if size >= _LARGE_ROW:
        for slot, row in zip(slots.tolist(), rows.tolist(), strict=True):
            view[slot].copy_(values[row])
        return
    step = _CHUNK_BYTES // max(1, size)
    for start in range(0, len(rows), step):
        view[slots[start : start + step]] = values[rows[start : start + step].to(values.device)].cpu()
