"""Turns a record, in whatever shape a training loop has it, into columns with one row count."""

import dataclasses
import numbers
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbutils._core.batches import is_array
from nbutils._core.values import as_tensor
from nbutils.logs._columns import Column, Columns, Schema, Spec, require_distinct
from nbutils.logs._padding import Padding

Fields = Mapping[str, bool | Callable[[Any], Any]]

_UNNAMED = "value"


class RecordReader:
    """The options that `BoundedLog` and `DiskLog` share."""

    def __init__(self, fields: Fields | None, missing: str, pad_value: Any) -> None:
        if not isinstance(fields, Mapping | None):
            raise TypeError(
                f"fields must map names to False or to a function, not be a {type(fields).__name__}"
            )
        self.fields = {str(name): action for name, action in (fields or {}).items()}
        for name, action in self.fields.items():
            if not isinstance(action, bool) and not callable(action):
                raise TypeError(f"fields[{name!r}] must be False or a function, not {action!r}")
        if missing not in ("error", "mask"):
            raise ValueError(f"missing must be 'error' or 'mask', not {missing!r}")
        self.missing, self.padding = missing, Padding(pad_value)
        self._unmatched = set(self.fields)

    def read(self, record: Any, lengths: Any, known: Schema | None) -> tuple[Columns, int]:
        """Return the record's columns, which may share its memory, and their number of rows."""
        with torch.no_grad():
            columns = self._columns(record, known or {})
        if not columns:
            raise ValueError("the record has no field to log: each one is None, empty or dropped")
        require_distinct(columns)
        if known is None and self._unmatched and self.missing == "error":
            warnings.warn(
                f"fields names {sorted(self._unmatched)}, but the record has {list(columns)}", stacklevel=3
            )
        rows = _row_count(columns)
        columns = {name: _broadcast(column, rows) for name, column in columns.items()}
        for name, given in self._lengths_by_field(lengths, columns):
            columns[name] = replace(columns[name], lengths=_checked_lengths(name, given, columns[name]))
        return columns, rows

    def _columns(self, record: Any, known: Schema) -> Columns:
        leaves = list(self._leaves("", record))
        sizes = {len(value) for _, value in leaves if not _is_list_of_arrays(value) and _has_rows(value)}
        sizes = sizes - {1} or sizes
        columns: Columns = {}
        while leaves:
            name, value = leaves.pop(0)
            if _is_list_of_arrays(value) and not _is_one_per_row(name, value, sizes, known):
                leaves[:0] = self._leaves(name, tuple(value), already_applied=True)
            elif name in columns:
                raise ValueError(f"two fields are both called {name!r}")
            else:
                try:
                    columns[name] = _in_known_dtype(self._column(name, value), value, known.get(name))
                except TypeError as error:
                    raise TypeError(f"{error}. To drop it, pass fields={{{name!r}: False}}") from None
        return columns

    def _leaves(self, name: str, value: Any, already_applied: bool = False) -> Iterator[tuple[str, Any]]:
        own_name = name or (_UNNAMED if is_array(value) else "")
        self._unmatched.discard(own_name)
        action = True if already_applied else self.fields.get(own_name, True)
        if callable(action) and value is not None:
            try:
                value = action(value.detach() if isinstance(value, Tensor) else value)
            except Exception as error:
                error.add_note(f"This came from the function given for field {own_name!r}.")
                raise
        if value is None or action is False or _is_key_value_cache(value):
            self._unmatched -= {other for other in self._unmatched if other.startswith(f"{name}.")}
        elif (children := _children(value, top=not name)) is None:
            yield name or _UNNAMED, value
        else:
            for key, child in children:
                yield from self._leaves(f"{name}.{key}" if name else str(key), child)

    def _column(self, name: str, value: Any) -> Column:
        if isinstance(value, np.ndarray) and value.dtype.kind in "UTO":
            value = value.tolist()
        if isinstance(value, Tensor) and value.is_nested:
            value = list(value.unbind())
        strings = [value] if isinstance(value, str | os.PathLike) else value
        if (
            isinstance(strings, list | tuple)
            and strings
            and all(isinstance(s, str | os.PathLike) for s in strings)
        ):
            return Column.of_text([os.fsdecode(string) for string in strings])
        if (
            isinstance(value, list | tuple)
            and value
            and all(is_array(v) or isinstance(v, list) for v in value)
        ):
            return self.padding.stack(name, [as_tensor(row, f"a row of field {name!r}") for row in value])
        tensor = as_tensor(value, f"field {name!r}")
        return Column(tensor if tensor.ndim else tensor[None])

    def _lengths_by_field(self, lengths: Any, columns: Columns) -> Iterator[tuple[str, Any]]:
        sequences = [name for name, column in columns.items() if column.values.ndim > 1 and not column.text]
        if lengths is not None and not isinstance(lengths, Mapping):
            if len(sequences) != 1:
                raise ValueError(f"lengths must say which of {sequences} it is for: pass {{name: lengths}}")
            lengths = {sequences[0]: lengths}
        for key, given in (lengths or {}).items():
            name = str(key)
            inside = [other for other in sequences if f"{other}.".startswith(f"{name}.")]
            dropped = any(f"{name}.".startswith(f"{f}.") and a is False for f, a in self.fields.items())
            if given is not None and not inside and not dropped:
                raise ValueError(f"lengths names {name!r}, but the fields that are sequences are {sequences}")
            if given is not None:
                yield from ((other, given) for other in inside)


def _children(value: Any, top: bool) -> Any:
    """Return the (name, value) pairs of a container of fields, or None for a field's own values."""
    if isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, SimpleNamespace):
        return vars(value).items()
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return zip(value._fields, value, strict=True)
    if not isinstance(value, list | tuple):
        return None
    plain = numbers.Number | np.generic | str | os.PathLike
    if isinstance(value, list) and not top:
        # A None among values is a missing row, which must not turn them into separate fields.
        values = [item for item in value if item is not None]
        kinds = (plain, list, Tensor | np.ndarray) if len(values) == len(value) else (plain,)
        if (values or not value) and any(all(isinstance(item, kind) for item in values) for kind in kinds):
            return None
    return None if value and all(isinstance(item, plain) for item in value) else enumerate(value)


def _is_key_value_cache(value: Any) -> bool:
    """A Hugging Face decoder returns its working state among its outputs."""
    return any(base.__module__ == "transformers.cache_utils" for base in type(value).__mro__)


def _in_known_dtype(column: Column, value: Any, known: Spec | None) -> Column:
    """Python's numbers have no dtype of their own: `loss = 0` fits a float field, and `[]` fits any."""
    if column.text or is_array(value) or isinstance(value, np.generic) or _is_list_of_arrays(value):
        return column
    if not column.values.numel():
        return replace(column, values=column.values.to(known.dtype if known else torch.int64))
    return (
        replace(column, values=column.values.to(known.dtype))
        if known and known.dtype.is_floating_point
        else column
    )


def _is_list_of_arrays(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_array, value))


def _has_rows(value: Any) -> bool:
    if is_array(value):
        return value.ndim > 0 and not getattr(value, "is_nested", False)
    return isinstance(value, list | tuple)


def _is_one_per_row(name: str, arrays: list[Any], sizes: set[int], known: Schema) -> bool:
    """A list of tensors may be ragged rows, or several fields such as a loader's [images, labels]."""
    if name in known or any(other.startswith(f"{name}.") for other in known):
        return name in known
    if len({(array.dtype, array.ndim) for array in arrays}) > 1:
        return False
    firsts = {len(array) if array.ndim else None for array in arrays}
    if not sizes or firsts != sizes:
        return firsts != {None} or not sizes or len(arrays) in sizes
    return len(arrays) in sizes and arrays[0].ndim == 1


def _row_count(columns: Columns) -> int:
    sizes = {name: len(column.values) for name, column in columns.items() if len(column.values) != 1}
    if not sizes:
        return 1
    rows = Counter(sizes.values()).most_common(1)[0][0]
    for name, size in sizes.items():
        if size != rows:
            other = next(other for other in sizes if sizes[other] == rows)
            raise ValueError(
                f"field {name!r} has {size} rows, but {other!r} has {rows}. Fields must share their first "
                f"dimension, or have one row; to drop this one, pass fields={{{name!r}: False}}"
            )
    return rows


def _broadcast(column: Column, rows: int) -> Column:
    if len(column.values) == rows:
        return column
    lengths = None if column.lengths is None else column.lengths.expand(rows)
    return replace(column, values=column.values.expand(rows, *column.values.shape[1:]), lengths=lengths)


def _checked_lengths(name: str, given: Any, column: Column) -> Tensor:
    rows, width = column.values.shape[:2]
    lengths = as_tensor(given, f"the lengths of field {name!r}").cpu()
    if lengths.shape == (rows, width) and ((lengths == 0) | (lengths == 1)).all():  # an attention mask
        lengths = lengths.long().sum(1)
    if lengths.shape not in ((), (1,), (rows,)) or (lengths.long().clamp(0, width) != lengths).any():
        raise ValueError(f"the lengths of field {name!r} must be {rows} whole numbers from 0 to {width}")
    return lengths.long().expand(rows)
