"""What fills the end of a short sequence, and a row that is missing."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbutils.logs._columns import Column, Schema


class Padding:
    def __init__(self, pad_value: Any) -> None:
        def checked(value: Any) -> float:
            if not isinstance(value, numbers.Real):
                raise TypeError(f"pad_value must be a number, or map field names to numbers; got {value!r}")
            return value.item() if isinstance(value, np.generic) else value  # type: ignore[return-value]

        self.setting: float | dict[str, float] = (
            {str(name): checked(value) for name, value in pad_value.items()}
            if isinstance(pad_value, Mapping)
            else checked(pad_value)
        )

    def value(self, name: str, dtype: torch.dtype) -> Tensor:
        """Return the field's padding as a scalar tensor. Raises ValueError if its dtype cannot hold it."""
        value = self.setting
        if isinstance(value, dict):
            groups = [group for group in value if f"{name}.".startswith(f"{group}.")]
            value = value[max(groups, key=len)] if groups else 0
        wide = torch.int64 if isinstance(value, int) else torch.float64
        padding = torch.tensor(value, dtype=wide, device="cpu").to(dtype)
        stored = padding.item()
        if math.isinf(stored) != math.isinf(value) if dtype.is_floating_point else stored != value:
            raise ValueError(
                f"field {name!r} is {dtype}, which cannot hold the pad_value {value}: "
                "pass a dict with a value for each field"
            )
        return padding

    def check(self, schema: Schema) -> None:
        for name, spec in schema.items():
            if (spec.ragged or spec.masked) and not spec.text:
                self.value(name, spec.dtype)

    def stack(self, name: str, rows: list[Tensor]) -> Column:
        """Join sequences of different length. An empty one has no dtype of its own."""
        first = next((row for row in rows if row.numel()), rows[0])
        for row in rows:
            same = (row.dtype, row.ndim, row.shape[1:]) == (first.dtype, first.ndim, first.shape[1:])
            if not same and row.shape != (0,):
                raise ValueError(
                    f"the rows of field {name!r} may differ only in length, but one is {first.dtype} "
                    f"{list(first.shape)} and another {row.dtype} {list(row.shape)}"
                )
        if all(row.shape == first.shape and row.dtype == first.dtype for row in rows):
            return Column(torch.stack(rows))
        lengths = [len(row) for row in rows]
        values = self.value(name, first.dtype).expand(len(rows), max(lengths), *first.shape[1:]).clone()
        for target, row in zip(values, rows, strict=True):
            if len(row):
                target[: len(row)] = row
        return Column(values, torch.tensor(lengths, device="cpu"))
