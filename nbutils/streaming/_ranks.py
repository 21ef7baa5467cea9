"""From quantiles to positions in sorted data, and from the values there to a quantile."""

from typing import Any

import numpy as np

from nbutils._core.values import as_tensor


def checked_quantiles(q: Any) -> np.ndarray:
    """Return `q` as a float64 array of its own shape."""
    fractions = as_tensor(q, "q").cpu().double().numpy()
    if len(wrong := fractions[~((fractions >= 0) & (fractions <= 1))]):
        raise ValueError(f"q must lie between 0 and 1, not {wrong[0]:g}; the 99th percentile is 0.99")
    return fractions


def positions(fractions: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return, flat, the rank at or below each quantile, and how far it lies towards the next."""
    weights, ranks = np.modf(fractions.ravel() * (count - 1))
    return np.minimum(ranks.astype(np.int64), count - 1), weights


def interpolate(below: np.ndarray, above: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """NumPy's linear interpolation, to the bit, except where its difference would overflow."""
    with np.errstate(all="ignore"):
        gap = above - below
        near = np.where(weights < 0.5, below + gap * weights, above - gap * (1 - weights))
        far = below * (1 - weights) + above * weights
    return np.where((weights == 0) | (below == above), below, np.where(np.isfinite(gap), near, far))
