"""Where a histogram's edges go. A rule yields a number of bins, which is capped before any allocation."""

import math
from functools import cache

import numpy as np

RULES = ("auto", "fd", "doane", "scott", "stone", "rice", "sturges", "sqrt")

_LARGEST = float(np.finfo(np.float64).max)
# Tukey's fence for "far out" values, in interquartile ranges.
_FENCE = 3


def bins_asked(rule: str, sample: np.ndarray, n: int, low: float, high: float) -> float:
    """Return the bins, perhaps infinitely many, that NumPy's `rule` wants for `n` values from low to high.

    `sample` is sorted, and is all the values or stands for them.
    """
    if low == high:
        return 1
    # A power of two brings the range near 1 and rounds nothing, so no square below overflows.
    exponent = -math.frexp(max(-low, high))[1]
    span = math.ldexp(high, exponent) - math.ldexp(low, exponent)
    sturges, sqrt = span / (math.log2(n) + 1), span / math.sqrt(n)
    if rule in ("fd", "auto"):
        first, third = _quartiles(sample)
        width = 2 * (math.ldexp(third, exponent) - math.ldexp(first, exponent)) * n ** (-1 / 3)
        if rule == "auto":
            width = min(max(width, sqrt / 2), sturges)
        elif width == 0 and first < third:
            return math.inf
    elif rule in ("scott", "doane", "stone"):
        width = _width_from_shape(rule, np.ldexp(sample, exponent), n, span)
    else:
        width = {"sturges": sturges, "sqrt": sqrt, "rice": span / (2 * n ** (1 / 3))}[rule]
    return float(np.ceil(span / width)) if width else 1


def _width_from_shape(rule: str, sample: np.ndarray, n: int, span: float) -> float:
    std = float(sample.std())
    if std == 0:
        return 0
    if rule == "scott":
        return (24 * math.pi**0.5 / n) ** (1 / 3) * std
    if rule == "stone":
        return _stone_width(sample) * (len(sample) / n) ** (1 / 3)
    if n <= 2:
        return 0
    skew = abs(float(np.mean(((sample - sample.mean()) / std) ** 3)))
    return span / (1 + math.log2(n) + math.log2(1 + skew / math.sqrt(6 * (n - 2) / ((n + 1) * (n + 3)))))


def _stone_width(sample: np.ndarray) -> float:
    n, span = len(sample), float(sample[-1] - sample[0])

    def risk(bins: int) -> float:
        starts = sample.searchsorted(np.linspace(sample[0], sample[-1], bins + 1)[:-1])
        shares = np.diff(starts, append=n) / n
        return (2 - (n + 1) * shares.dot(shares)) * bins

    return span / min(range(1, max(100, math.isqrt(n)) + 1), key=risk)


def _quartiles(sample: np.ndarray) -> tuple[float, float]:
    def at(q: float) -> float:
        index, weight = divmod(q * (len(sample) - 1), 1)
        below, above = float(sample[int(index)]), float(sample[int(index) + (weight > 0)])
        gap = above - below
        return below + gap * weight if gap < math.inf else below * (1 - weight) + above * weight

    return at(0.25), at(0.75)


def even_edges(low: float, high: float, bins: int) -> np.ndarray:
    if low == high:
        low = max(min(low - 0.5, math.nextafter(low, -math.inf)), -_LARGEST)
        high = min(max(high + 0.5, math.nextafter(high, math.inf)), _LARGEST)
    scale = 1 if max(-low, high) < 1e307 else 4
    edges = (np.linspace(low / scale, high / scale, bins + 1) * scale).clip(low, high)
    edges[0], edges[-1] = low, high
    return edges if (edges[1:] > edges[:-1]).all() else np.unique(edges)


def rule_edges(
    rule: str, sample: np.ndarray, n: int, low: float, high: float, max_bins: int, integers: bool
) -> np.ndarray:
    """Return the edges that `rule` asks for, or `max_bins` that resolve the bulk if it asks for more."""

    def at_most(bins: float, start: float, stop: float) -> int:
        return int(max(1, min(bins, stop - start if integers else bins)))

    asked = bins_asked(rule, sample, n, low, high)
    # NumPy's own cap on "auto" saves memory by putting all the bulk in one bin.
    wanted = max(asked, bins_asked("fd", sample, n, low, high)) if rule == "auto" else asked
    if integers:
        wanted = min(wanted, high - low)
    start, stop = _bulk(sample) if wanted > max_bins >= 3 else (low, high)
    if start == stop or (start, stop) == (low, high):
        return even_edges(low, high, at_most(min(asked, max_bins), low, high))
    # The bulk's largest value belongs with the bulk, not with the outliers above.
    stop = min(high, max(math.nextafter(stop, math.inf), stop + integers))
    bins = min(max_bins - (low < start) - (stop < high), asked)
    return np.unique(np.concatenate([[low], even_edges(start, stop, at_most(bins, start, stop)), [high]]))


def _bulk(sample: np.ndarray) -> tuple[float, float]:
    first, third = _quartiles(sample)
    if first == third and len(others := sample[sample != first]):  # mostly one value, as after pruning
        spread = _quartiles(others)
        first, third = min(first, spread[0]), max(third, spread[1])
    reach = _FENCE * (third - first)
    inside = sample[sample.searchsorted(first - reach) : sample.searchsorted(third + reach, "right")]
    return float(inside[0]), float(inside[-1])


@cache
def _tensorflow_grid() -> np.ndarray:
    positive = [1e-12]
    while positive[-1] * 1.1 < 1e20:
        positive.append(positive[-1] * 1.1)
    return np.array([*(-edge for edge in reversed(positive)), 0, *positive])


def tensorflow_edges(low: float, high: float) -> np.ndarray:
    """Return the part of TensorBoard's default grid that covers the range, extended where it must be."""
    grid = _tensorflow_grid()
    grid = np.concatenate([[low] if low < grid[0] else [], grid, [high] if high > grid[-1] else []])
    first = min(int(grid.searchsorted(low, "right")) - 1, len(grid) - 2)
    return grid[first : grid.searchsorted(high, "right") + 1]


def merge_emptiest(counts: np.ndarray, edges: np.ndarray, max_bins: int) -> tuple[np.ndarray, np.ndarray]:
    """Keep the edges beside the fullest bins, and merge across the others."""
    if len(counts) <= max_bins:
        return counts, edges
    inner = np.argsort(-(counts[:-1] + counts[1:]), kind="stable")[: max_bins - 1] + 1
    starts = np.concatenate([[0], np.sort(inner)])
    return np.add.reduceat(counts, starts), np.append(edges[starts], edges[-1])
