import errno
import math
from fractions import Fraction

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import MiB, full_disk
from value_strategies import as_float64, layouts_of, tensors

from nbutils.memory import run_capped
from nbutils.streaming import ExactQuantiles, exact_quantile

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Sparse")


def assert_exact(found, values, q):
    if np.isnan(values).any():
        assert math.isnan(found)
        return
    ordered, position = np.sort(values).tolist(), q * (len(values) - 1)
    below, above = ordered[math.floor(position)], ordered[math.ceil(position)]
    if math.isinf(below) or math.isinf(above):
        np.testing.assert_equal(found, below + above)
        return
    exact = Fraction(below) + (Fraction(above) - Fraction(below)) * Fraction(position % 1)
    assert abs(Fraction(found) - exact) <= 2 * math.ulp(max(abs(below), abs(above)))
    assert below <= found <= above


@given(x=tensors(nan=False) | tensors(), q=st.floats(0, 1) | st.sampled_from([0, 0.5, 1]))
def test_one_tensor_against_exact_arithmetic(device, x, q):
    assert_exact(exact_quantile(x.to(device), q).item(), as_float64(x), q)


@given(
    batches=st.lists(tensors(nan=False), min_size=1, max_size=4),
    budget=st.integers(1, 3000),
    q=st.floats(0, 1),
)
def test_batches_of_mixed_dtypes_in_any_budget(batches, budget, q):
    found = exact_quantile(iter(batches), q, budget=budget)
    assert_exact(found.item(), np.concatenate([as_float64(batch) for batch in batches]), q)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("points", [3, 2001])
def test_equal_to_numpy_to_the_bit(device, dtype, points):
    x, q = torch.randn(600_000, dtype=dtype), np.linspace(0, 1, points)
    expected = np.quantile(as_float64(x), q)
    np.testing.assert_array_equal(exact_quantile(x.to(device), q), expected)
    np.testing.assert_array_equal(exact_quantile(x.to(device).split(70_001), q, budget="1MiB"), expected)


def test_more_than_2_to_the_24_values():
    count = 2**24 + 2
    batches = (part.int() for part in torch.arange(count).flip(0).split(2**22))
    assert exact_quantile(batches, [0.5, 1]).tolist() == [(count - 1) / 2, count - 1]


def test_known_awkward_inputs(device):
    assert exact_quantile(torch.tensor([1, 2, 3], dtype=torch.bfloat16, device=device), 0.5) == 2
    assert exact_quantile(torch.tensor([-1.7e308, 1.7e308], dtype=torch.float64, device=device), 0.5) == 0
    assert exact_quantile(torch.tensor([1, -math.nan, 2], device=device), [0.5, 1]).isnan().all()


def test_every_layout_and_kind_of_batch():
    x = torch.randn(30, 40).relu()
    expected = np.quantile(as_float64(x), [[0.2], [0.9]]).tolist()
    for other in layouts_of(x):
        assert exact_quantile([{"map": other}], [[0.2], [0.9]], key="map").tolist() == expected
    assert exact_quantile([(x, torch.ones(30))], [[0.2], [0.9]]).tolist() == expected
    assert exact_quantile(x, []).shape == (0,)


def test_a_reused_buffer_is_copied_and_updates_may_follow_a_read():
    buffer = torch.zeros(100)
    with ExactQuantiles(budget=500) as quantiles:
        for value in range(5):
            assert quantiles.update(buffer.fill_(value)).quantile(0.5) == value / 2
        assert quantiles.count == 500 and "on disk=1.46 KiB" in repr(quantiles)
    with pytest.raises(ValueError, match="closed"):
        quantiles.quantile(0.5)


def test_bad_arguments_are_refused_before_any_batch_is_read(tmp_path):
    batches = iter([torch.ones(3)])
    for options in ({"q": 50}, {"budget": "lots"}, {"spill_dir": tmp_path / "missing"}):
        with pytest.raises(ValueError, match=next(iter(options))):
            exact_quantile(batches, **{"q": 0.5, **options})
    assert exact_quantile(batches, 0.5) == 1
    with pytest.raises(ValueError, match="used up"):
        exact_quantile(batches, 0.5)


@pytest.mark.linux
def test_a_full_disk_loses_nothing_and_leaves_nothing(tmp_path):
    descriptors = psutil.Process().num_fds()
    with ExactQuantiles(budget=1000, spill_dir=tmp_path) as quantiles:
        quantiles.update(torch.arange(1001.0))
        with full_disk(after=100_000), pytest.raises(OSError, match="spill_dir=") as caught:
            quantiles.update(torch.zeros(MiB))
        assert caught.value.errno == errno.EFBIG
        assert (quantiles.count, quantiles.quantile(0.5)) == (1001, 500)
        assert quantiles.update(torch.full((2,), 2000.0)).quantile(0.5) == 501
    with full_disk(after=100_000), pytest.raises(OSError, match="more room"):
        exact_quantile([torch.zeros(MiB)], 0.5, budget=1000, spill_dir=tmp_path)
    assert not list(tmp_path.iterdir()) and psutil.Process().num_fds() == descriptors


@pytest.mark.linux
def test_800_mib_stay_near_the_budget():
    def median():
        batch = torch.empty(MiB)
        return exact_quantile((batch.fill_(value) for value in range(200)), 0.5, budget="64MiB").item()

    outcome = run_capped(median, limit="128MiB")
    assert outcome.value == 99.5 and outcome.peak < 84 * MiB
