"""The first pass of a histogram: the range and the sums of the values."""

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


def exercise(dtype: str) -> None:
    summarise(np.zeros(1, dtype))
