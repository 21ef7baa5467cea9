"""`BoundedLog`: a sample of a stream of batches that never outgrows its budget."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

import cloudpickle
import numpy as np
import torch

from nbutils._core.checks import whole_number
from nbutils._core.sizes import Size, format_size, positive_size
from nbutils._core.state import Stateful
from nbutils.logs import _columns as cols
from nbutils.logs._draws import Draws
from nbutils.logs._keepers import Floors, Highest, PerClass, classes_of
from nbutils.logs._means import Totals, added, totals_of
from nbutils.logs._policies import Balanced, Batch, ByFunction, as_policy, parse_policy, same_policy
from nbutils.logs._records import Fields, RecordReader
from nbutils.logs._rows import MOST_VALUES_IN_A_CELL, Rows
from nbutils.logs._store import Store, row_bytes

if TYPE_CHECKING:
    import pandas as pd


class BoundedLog(Stateful):
    """Keeps as many rows as fit in `budget`, chosen by `policy`, and exact means of all the metrics.

    `policy` is `Uniform()` by default, another policy, or a function from a record to one priority per row.
    `fields` maps a dotted name to False, to drop it, or to a function whose result is stored in its place.
    A field that only some batches have is an error, unless `missing="mask"`. Sequences are padded to the
    longest seen, with `pad_value`: one number, or one for each field.

    >>> log = BoundedLog("1KiB", seed=0)
    >>> for step in range(100):
    ...     _ = log.append({"x": torch.zeros(8, 16), "aux": {"loss": float(step)}})
    >>> len(log), log.seen, log.means["aux.loss"]
    (11, 800, 49.5)
    """

    _KIND = "BoundedLog"
    _VERSION = 1

    def __init__(
        self,
        budget: Size,
        policy: Any = None,
        *,
        fields: Fields | None = None,
        missing: str = "error",
        pad_value: float | Mapping[str, float] = 0,
        seed: int | None = None,
    ) -> None:
        self._budget, self._policy = positive_size(budget, "budget"), as_policy(policy)
        self._reader = RecordReader(fields, missing, pad_value)
        self._draws = Draws(seed)
        self._reset()

    def _reset(self) -> None:
        self._store = Store(self._budget, self._reader.padding)
        by_class = self._policy.field if isinstance(self._policy, Balanced) else None
        self._keeper = Highest(self._store) if by_class is None else PerClass(self._store, by_class)
        self._seen = self._batches = 0
        self._totals: Totals = {}

    def __len__(self) -> int:
        return self._store.size

    @property
    def budget(self) -> int:
        return self._budget

    @property
    def seen(self) -> int:
        """The number of rows appended, kept or not."""
        return self._seen

    @property
    def nbytes(self) -> int:
        """The memory that the rows take, with their padding and bookkeeping."""
        fixed, per_row = self._keeper.overhead()
        return fixed + len(self) * (self._store.row_bytes + per_row)

    @property
    def means(self) -> dict[str, float]:
        """The mean over every row seen, less padding, of each numeric field of up to 16 values a row."""
        return {name: total / count for name, (total, count) in self._totals.items() if count}

    def append(self, record: Any, lengths: Any = None) -> Self:
        """Offer a batch: nested dicts, tuples or dataclasses of tensors that share their first dimension.

        A scalar or a single row is repeated for each row. Lists of strings, and of sequences of different
        length, are fields too. For a batch that comes padded, `lengths` maps a field's name to its true
        lengths or its attention mask. A refused batch leaves the log as it was.
        """
        known = self._store.schema or None
        columns, rows = self._reader.read(record, lengths, known)
        if not rows:
            return self
        schema = cols.joined(known, cols.schema_of(columns), self._reader.missing == "mask")
        totals, rng = totals_of(columns), self._draws.rng
        unused = rng.bit_generator.state
        try:
            keys = self._policy._priorities(Batch(record, columns, rows, self._batches), rng).astype(complex)
            classes = self._classes(columns)
            capacity = self._make_room(schema, classes, rows, {})
        except Exception:
            rng.bit_generator.state = unused
            raise
        keys.imag = -np.arange(self._seen, self._seen + rows)
        keys[np.isnan(keys.real)] = complex(-math.inf, -math.inf)
        self._seen, self._batches = self._seen + rows, self._batches + 1
        self._totals = added(self._totals, totals, schema)
        self._offer(columns, keys, classes, capacity)
        return self

    def _classes(self, columns: cols.Columns) -> list[Any]:
        return classes_of(columns[self._policy.field]) if isinstance(self._policy, Balanced) else []

    def _make_room(self, schema: cols.Schema, classes: Iterable[Any], incoming: int, floors: Floors) -> int:
        """Check that rows of `schema` fit, then evict and widen as needed. Returns how many fit."""
        store, changed = self._store, schema != self._store.schema
        size = row_bytes(schema) if changed else store.row_bytes
        fixed, per_row = self._keeper.overhead(classes)
        capacity = (self._budget - fixed) // (size + per_row)
        if capacity < 1:
            name = max(schema, key=lambda name: schema[name].nbytes)
            shared = f", of which the classes of {self._policy!r} take {format_size(fixed)}" if fixed else ""
            raise ValueError(
                f"one row takes {format_size(size + per_row)}, and the budget is {format_size(self._budget)}"
                f"{shared}. Its largest field is {name!r}, at {format_size(schema[name].nbytes)}: raise the "
                "budget, or drop or shrink that field with fields="
            )
        if changed:
            self._reader.padding.check(schema)
        store.reserve(min(capacity, len(self) + incoming) * size)
        if floors or len(self) > capacity:
            self._keeper.shrink(capacity, floors)
        if changed:
            store.widen(schema)
        return capacity

    def _offer(self, columns: cols.Columns, keys: np.ndarray, classes: list[Any], capacity: int) -> None:
        for rows, slots in self._keeper.offer(keys, classes, capacity):
            self._store.write(slots, columns, rows)

    def merge(self, other: "BoundedLog") -> Self:
        """Append the stream of `other`, and stay a fair sample of both.

        If `other` has kept a smaller share of its rows than this log could, this one keeps that share too.
        """
        self._require_same_kind(other)
        if not same_policy(self._policy, other._policy):
            raise ValueError(
                f"cannot merge logs with different policies: {self._policy!r} and {other._policy!r}"
            )
        if other is self or (self._policy._RANDOM and self._draws.streams & other._draws.streams):
            raise ValueError(
                "cannot merge logs whose random draws are the same: they have one seed, one is a copy of the "
                "other, or they were merged before. Give each log its own seed"
            )
        if not other.seen:
            return self
        schema = cols.joined(self._store.schema or None, other._store.schema, self._reader.missing == "mask")
        shift = 1j * self._seen
        floors = {label: floor - shift for label, floor in other._keeper.floors.items()}
        capacity = self._make_room(schema, floors, len(other), floors)
        for slots in other._store.chunks():
            columns = other._store.read(slots)
            self._offer(columns, other._store.keys[slots] - shift, self._classes(columns), capacity)
        self._seen, self._batches = self._seen + other._seen, self._batches + other._batches
        self._totals = added(self._totals, other._totals, schema)
        self._draws.streams.update(other._draws.streams)
        return self

    def clear(self) -> None:
        """Forget the rows, the fields and the means, and release the memory. Later draws are new ones."""
        self._draws = self._draws.restarted()
        self._reset()

    def collect(self, fields: str | Iterable[str] | None = None) -> Rows:
        """Return the kept rows in the order of their arrival. This is a copy, outside the budget."""
        return self._rows(self._arrival_order(), self._selected(fields))

    def batches(self, size: int, fields: str | Iterable[str] | None = None) -> Iterator[Rows]:
        """Yield the rows of `collect`, `size` at a time."""
        size, order, names = whole_number(size, "size"), self._arrival_order(), self._selected(fields)
        store, seen = self._store, self._seen

        def pieces() -> Iterator[Rows]:
            for start in range(0, len(order), size):
                if self._store is not store or self._seen != seen:
                    raise RuntimeError("the log changed while its batches were being read: use collect()")
                yield self._rows(order[start : start + size], names)

        return pieces()

    def to_frame(self) -> "pd.DataFrame":
        """Return a table with a line for each kept row. Fields of over 512 values a row are left out."""
        specs = self._store.schema.items()
        return self.collect(
            [n for n, s in specs if s.text or math.prod(s.shape) <= MOST_VALUES_IN_A_CELL]
        ).to_frame()

    def _selected(self, fields: str | Iterable[str] | None) -> list[str]:
        return cols.selected(self._store.schema, fields) if self._seen else []

    def _arrival_order(self) -> np.ndarray:
        return self._store.keys[: len(self)].imag.argsort()[::-1].copy()

    def _rows(self, slots: np.ndarray, names: list[str]) -> Rows:
        indices = -self._store.keys[slots].imag.astype(np.int64)
        return Rows(self._store.read(slots, names), torch.from_numpy(indices))

    def _export(self) -> dict[str, Any]:
        order = self._arrival_order()
        keys = self._store.keys[order]
        return {
            "budget": self._budget,
            "policy": self._policy._plain(),
            "missing": self._reader.missing,
            "pad_value": self._reader.padding.setting,
            "dropped": [name for name, action in self._reader.fields.items() if action is False],
            "draws": self._draws.plain(),
            "seen": self._seen,
            "batches": self._batches,
            "totals": {name: list(total) for name, total in self._totals.items()},
            "floors": [[label, float(f.real), float(f.imag)] for label, f in self._keeper.floors.items()],
            "schema": cols.plain_schema(self._store.schema),
            "priorities": torch.from_numpy(keys.real.copy()),
            "indices": torch.from_numpy(-keys.imag.astype(np.int64)),
            "tensors": cols.packed(self._store.read(order)),
        }

    def _restore(self, state: Mapping[str, Any]) -> None:
        # A state holds no code, so functions are those that this log was made with.
        policy = parse_policy(state["policy"])
        if isinstance(policy, ByFunction) and isinstance(self._policy, ByFunction):
            policy = self._policy
        fields = {**dict.fromkeys(state["dropped"], False), **self._reader.fields}
        log = BoundedLog(
            state["budget"], policy, fields=fields, missing=state["missing"], pad_value=state["pad_value"]
        )
        log._draws = Draws.parse(state["draws"])
        log._seen, log._batches = (whole_number(state[name], name, 0) for name in ("seen", "batches"))
        log._totals = {name: (total, count) for name, (total, count) in state["totals"].items()}
        if schema := cols.parse_schema(state["schema"]):
            keys = state["priorities"].cpu().numpy() - 1j * state["indices"].cpu().numpy()
            columns = cols.unpacked(schema, len(keys), lambda name: state["tensors"][name].cpu())
            floors = {label: complex(real, imaginary) for label, real, imaginary in state["floors"]}
            log._offer(
                columns, keys, log._classes(columns), log._make_room(schema, floors, len(keys), floors)
            )
        vars(self).update(vars(log))

    def _sibling(self, state: Mapping[str, Any]) -> Self:
        return type(self)(self._budget, self._policy, fields=self._reader.fields).load_state_dict(state)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.state_dict(), "functions": cloudpickle.dumps((self._policy, self._reader.fields))}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        policy, fields = cloudpickle.loads(state["functions"])
        BoundedLog.__init__(self, state["budget"], policy, fields=fields)
        self.load_state_dict(state)

    def __repr__(self) -> str:
        sizes = f"{format_size(self.nbytes)} of {format_size(self._budget)}"
        return f"BoundedLog({len(self):,} of {self._seen:,} rows, {sizes}, {self._policy!r})"
