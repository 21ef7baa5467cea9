import math
import sys
import warnings
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from support import MiB
from value_strategies import as_float64, layouts_of, tensors

from nbutils.memory import run_capped
from nbutils.streaming import histogram

RULES = ["auto", "fd", "doane", "scott", "stone", "rice", "sturges", "sqrt"]
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Sparse")


def assert_counts_match(result, x, *, covers=True):
    values = as_float64(x)
    finite, edges = values[np.isfinite(values)], result.edges.numpy()
    assert np.isfinite(edges).all() and (edges[1:] > edges[:-1]).all()
    assert (result.counts.dtype, result.edges.dtype) == (torch.int64, torch.float64)
    assert result.counts.tolist() == np.histogram(finite, edges)[0].tolist()
    assert not covers or result.counts.sum() == len(finite)
    others = [np.isnan(values).sum(), np.isposinf(values).sum(), np.isneginf(values).sum()]
    assert [result.nan, result.posinf, result.neginf] == others
    if len(finite):
        assert (result.min, result.max) == (finite.min(), finite.max())
    return finite


@given(
    x=tensors(min_size=0), bins=st.sampled_from([*RULES, "tensorflow", 1, 7, 300]), cap=st.integers(1, 300)
)
def test_any_values_and_any_bins(device, x, bins, cap):
    result = histogram(x.to(device), bins, max_bins=cap)
    assert_counts_match(result, x)
    assert len(result.counts) <= (cap if isinstance(bins, str) else bins)


@given(x=tensors())
def test_sums_against_exact_arithmetic(device, x):
    result = histogram(x[:120].to(device), 3)
    exact = [Fraction(value) for value in assert_counts_match(result, x[:120])]
    for found, terms in ((result.sum, exact), (result.sum_squares, [term**2 for term in exact])):
        slack = sum(map(abs, terms)) / 10**13 + Fraction(1e-320)
        if math.isinf(found):
            assert (sum(terms) if found > 0 else -sum(terms)) + slack > sys.float_info.max
        else:
            assert abs(Fraction(found) - sum(terms)) <= slack


@given(x=tensors(), more=st.lists(st.floats(allow_nan=False, allow_infinity=False), max_size=9))
def test_given_edges_that_values_sit_on(device, x, more):
    values = as_float64(x)
    edges = np.sort([*values[np.isfinite(values)][:8], *more, 0.0, 1.0])
    result = histogram(x.to(device), edges)
    assert result.edges.tolist() == np.unique(edges).tolist()
    assert_counts_match(result, x, covers=False)


@given(
    ends=st.lists(
        st.floats(allow_nan=False, allow_infinity=False) | st.floats(-3, 3), min_size=2, max_size=2
    ),
    bins=st.integers(1, 40),
    spacing=st.sampled_from(["even", "geometric", "crowded"]),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_many_values_on_and_beside_every_edge(device, ends, bins, spacing, dtype):
    """A long tensor is counted by another kernel than a short one, and float32 against rounded edges."""
    shares = np.linspace(0, 1, bins + 1)
    shares = {"even": shares, "geometric": 1e-9**shares, "crowded": shares**20}[spacing]
    with np.errstate(all="ignore"):
        edges = np.unique(np.nan_to_num(ends[0] * (1 - shares) + ends[1] * shares))
        on = edges.astype(dtype)
        beside = [np.nextafter(on, dtype(side)) for side in (-np.inf, np.inf)]
    assume(len(edges) > 1)
    values = np.concatenate([on, *beside, np.array([0.0, -0.0, np.nan, np.inf, -np.inf], dtype)])
    x = torch.from_numpy(np.resize(values, 20_003))
    assert_counts_match(histogram(x.to(device), edges), x, covers=False)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("size", [3, 100, 5000])
def test_a_tame_rule_gives_numpys_edges(rule, size):
    if rule == "auto" and np.lib.NumpyVersion(np.__version__) < "2.3.0":
        pytest.skip("NumPy changed this rule in 2.3")
    for x in (torch.randn(size), torch.rand(size).double() ** 2 + 7):
        with warnings.catch_warnings(action="ignore"):
            expected = np.histogram_bin_edges(as_float64(x), rule)
        np.testing.assert_array_equal(histogram(x, rule).edges, expected)


@pytest.mark.parametrize("bins", ["auto", "tensorflow", "scott", "stone", 64, 2**20])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_tensor(device, bins, dtype):
    x = (torch.randn(700_001) ** 3).to(dtype)
    x[::1001], x[5], x[-1] = math.nan, math.inf, 1e30
    assert_counts_match(histogram(x.to(device), bins), x)


@pytest.mark.parametrize("rule", ["fd", "auto"])
@pytest.mark.parametrize(("spread", "outliers"), [(1e-9, [5.0]), (1e-300, [-1e308, 1e308])])
def test_the_bulk_keeps_its_shape_beside_outliers(device, rule, spread, outliers):
    x = torch.cat([torch.rand(999).double() * spread, torch.tensor(outliers, dtype=torch.float64)])
    result = histogram(x.to(device), rule)
    assert_counts_match(result, x)
    assert len(result.counts) <= 256 and (result.counts > 0).sum() > 50
    assert result.counts[-1] == 1 and result.counts.max() < 40


def test_a_pruned_tensor_keeps_the_shape_of_the_rest():
    x = torch.randn(100_000) * (torch.rand(100_000) < 0.1)
    x[0] = 1e9
    assert (histogram(x).counts > 0).sum() > 150


def test_the_subsample_does_not_lock_on_to_one_column():
    x = torch.rand(2**16, 4) + torch.arange(4)
    assert histogram(x, "sqrt").counts.max() < x.numel() / 100


def test_tensorflow_is_the_writers_grid_where_that_fits(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        assert set(histogram(torch.rand(1000) + 1, "tensorflow").edges.tolist()) <= set(writer.default_bins)


@pytest.mark.parametrize("bins", ["auto", "tensorflow", 10])
def test_known_awkward_inputs(device, bins):
    def of(values, dtype=torch.float32):
        return histogram(torch.tensor(values, dtype=dtype, device=device), bins)

    assert of([1e25, 2e25]).counts.sum() == 2
    assert (of([math.nan] * 2).nan, of([math.nan] * 2).counts.sum()) == (2, 0)
    for constant in (0.0, 3.0, 1e30, sys.float_info.max, -sys.float_info.max, 5e-324):
        counts = of([constant] * 5, torch.float64).counts
        assert counts[counts > 0].tolist() == [5]
    wide = of([1, 1e6], torch.bfloat16)
    assert wide.counts.sum() == 2 and wide.max == 999424
    assert of([1] * 1001, torch.bfloat16).counts.max() == 1001


def test_a_signalling_nan_is_a_nan(device):
    x = torch.tensor([0x7F800001, 0x3F800000], dtype=torch.int32, device=device).view(torch.float32)
    result = histogram(x, "tensorflow")
    assert (result.nan, result.posinf, result.counts.sum()) == (1, 0, 1)


def test_integers_get_no_bin_narrower_than_one():
    assert histogram(torch.arange(10).repeat(10_000)).edges.diff().min() >= 1


@pytest.mark.parametrize("rows", [30, 3000])
def test_every_layout(rows):
    x = torch.randn(rows, 40).relu()
    for other in layouts_of(x):
        assert_counts_match(histogram(other), x)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"bins": "fancy"}, "no rule"),
        ({"bins": 0}, "at least 1"),
        ({"bins": 2.5}, "integer"),
        ({"bins": 10**12}, "limit is 1,048,576"),
        ({"bins": range(10**12)}, "limit is"),
        ({"bins": [2, 1]}, "never decrease"),
        ({"bins": [0, math.inf]}, "finite"),
        ({"bins": [1, 1]}, "two different"),
        ({"max_bins": 0}, "max_bins"),
    ],
)
def test_bad_bins_are_named(options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        histogram(torch.ones(3), **options)


@pytest.mark.linux
@pytest.mark.parametrize("kind", ["plain", "half", "gaps", "sparse"])
def test_extra_memory_does_not_grow_with_the_tensor(kind):
    def extra():
        from nbutils.memory import track_memory

        x = torch.empty(6000, 5000, dtype=torch.half if kind == "half" else torch.float32).uniform_()
        x = {"gaps": x[:, ::2], "sparse": torch.eye(10).to_sparse().sparse_resize_(x.shape, 2, 0)}.get(
            kind, x
        )
        with track_memory() as usage:
            histogram(x)
        return usage.peak

    assert run_capped(extra, limit="512MiB").value < 16 * MiB
