"""The two passes of a histogram: a summary of the values, then their counts between edges."""

import numpy as np

from nbutils.streaming._kernels.jit import kernel

_RUN = 1024
_MAGNITUDE = 2**63 - 1


@kernel()
def _flipped(bits: int) -> int:
    """Turn a float64's bits into an integer that sorts as the float does, or back."""
    return bits ^ ((bits >> 63) & _MAGNITUDE)


@kernel(reorder_sums=True)
def _summary_of_run(x: np.ndarray) -> tuple[float, float, float, float]:
    # The extremes are taken as integers: a floating-point minimum is not vectorised.
    low, high, total, squares = _MAGNITUDE, -_MAGNITUDE, 0.0, 0.0
    for i in range(x.size):
        value = np.float64(x[i])
        key = _flipped(np.float64(value).view(np.int64))
        low, high, total, squares = min(low, key), max(high, key), total + value, squares + value * value
    return np.int64(_flipped(low)).view(np.float64), np.int64(_flipped(high)).view(np.float64), total, squares


@kernel()
def summarise(x: np.ndarray) -> tuple[float, float, float, float, int, int, int]:
    """Return the min, max, sum and sum of squares of the finite values, and the NaNs, +infs and -infs."""
    low, high, total, squares = np.inf, -np.inf, 0.0, 0.0
    nan = posinf = neginf = 0
    for start in range(0, x.size, _RUN):
        run = x[start : start + _RUN]
        part = _summary_of_run(run)
        if not (np.isfinite(part[0]) and np.isfinite(part[1])):
            nan += np.isnan(run).sum()
            posinf += (run == np.inf).sum()
            neginf += (run == -np.inf).sum()
            run = run[np.isfinite(run)]
            if run.size == 0:
                continue
            part = _summary_of_run(run)
        low, high, total, squares = min(low, part[0]), max(high, part[1]), total + part[2], squares + part[3]
    return low, high, total, squares, nan, posinf, neginf


@kernel()
def _signed_log(value: float, tiny: float) -> int:
    """An integer that grows like the logarithm of `value` over `tiny`, and has its sign."""
    size = max(int(np.float64(abs(value)).view(np.int64) - np.float64(tiny).view(np.int64)), 0)
    return size if value > 0 else -size


@kernel()
def _find_cells(x: np.ndarray, low: float, high: float, tiny: float, last: int, out: np.ndarray) -> None:
    """Map values to cells 0..last. Any map that never decreases is correct; an even one is fast."""
    if tiny == 0:
        scale = min(last / (high / 2 - low / 2), 1e308)
        for i in range(x.size):
            position = (x[i] * 0.5 - low * 0.5) * scale
            position = position if position > 0 else 0.0
            out[i] = np.int32(position if position < last else last)
        return
    first, final = _signed_log(low, tiny), _signed_log(high, tiny)
    shift = 1
    while (final >> shift) - (first >> shift) > last:
        shift += 1
    for i in range(x.size):
        key = _signed_log(np.float64(x[i]), tiny)
        out[i] = min(max((key >> shift) - (first >> shift), 0), last) if x[i] == x[i] else 0


@kernel()
def count(x: np.ndarray, edges: np.ndarray, low: float, high: float, tiny: float, table: np.ndarray) -> None:
    """Add each value to `table[k]`, where k is the number of edges at or below it; NaN goes to 0.

    The span from `low` to `high` is cut into far more cells than bins. Most cells hold no edge, so their
    values need no comparison; the others search the few edges inside. Cells are even if `tiny` is zero, and
    otherwise logarithmic from that magnitude up.
    """
    last = max(2, min(x.size // 8, 64 * edges.size, 2**16))
    cells = np.empty(max(edges.size, _RUN), np.uint32)
    _find_cells(edges, low, high, tiny, last, cells)
    before = np.zeros(last + 2, np.uint32)
    for i in range(edges.size):
        before[cells[i] + 1] += 1
    for cell in range(last + 1):
        before[cell + 1] += before[cell]
    after = before[1:]
    for start in range(0, x.size, _RUN):
        run = x[start : start + _RUN]
        _find_cells(run, low, high, tiny, last, cells)
        for i in range(run.size):
            left, right = before[cells[i]], after[cells[i]]
            while left < right:
                middle = np.uint32((left + right) >> 1)
                if edges[middle] <= run[i]:
                    left = np.uint32(middle + 1)
                else:
                    right = middle
            table[left] += 1


def exercise(dtype: str) -> None:
    summarise(np.zeros(1, dtype))
    count(np.zeros(1, dtype), np.zeros(1), 0.0, 1.0, 0.0, np.zeros(2, np.int64))
