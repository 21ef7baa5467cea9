"""Exact running means of a log's metrics, over every row that it has seen."""

import math
from collections.abc import Mapping

import numpy as np

from nbutils.logs._columns import Columns, Schema, Spec

_MOST_VALUES = 16

# For each field: the sum of its values, and how many there were.
Totals = Mapping[str, tuple[float, int]]


def _is_small(spec: Spec) -> bool:
    return not spec.text and math.prod(spec.shape) <= _MOST_VALUES


def totals_of(columns: Columns) -> Totals:
    totals = {}
    for name, column in columns.items():
        if _is_small(column.spec):
            values = column.values.cpu().double().numpy()
            if column.lengths is not None:
                values = values[np.arange(values.shape[1]) < column.lengths.numpy()[:, None]]
            with np.errstate(all="ignore"):
                totals[name] = float(values.sum()), values.size
    return totals


def added(a: Totals, b: Totals, schema: Schema) -> Totals:
    """A field that has ever been too large has no mean, since some of its rows went uncounted."""
    pairs = (
        (name, a.get(name, (0.0, 0)), b.get(name, (0.0, 0))) for name in schema if _is_small(schema[name])
    )
    return {name: (first[0] + second[0], first[1] + second[1]) for name, first, second in pairs}
