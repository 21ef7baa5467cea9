import math
import pickle
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import through_a_file
from value_strategies import as_float64, layouts_of, tensors

from nbutils.streaming import QuantileSketch, RunningMoments

Q = np.linspace(0, 1, 23)
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Sparse")


def assert_within_error(sketch, x):
    values = as_float64(x)
    kept = values[~np.isnan(values)]
    assert (sketch.count, sketch.nan) == (len(kept), len(values) - len(kept))
    if len(kept):
        expected = np.quantile(kept, Q, method="lower")
        np.testing.assert_allclose(sketch.quantile(Q), expected, sketch.relative_error, sys.float_info.min)


def plain(sketch):
    return {name: torch.as_tensor(v).tolist() for name, v in sketch.state_dict().items() if name != "kind"}


@given(x=tensors(), error=st.sampled_from([0.9, 0.25, 0.05, 0.01, 2**-7, 1e-3, 1e-6]))
def test_the_guarantee(device, x, error):
    assert_within_error(QuantileSketch(error).update(x.to(device)), x)


@pytest.mark.parametrize("error", [0.01, 1e-3, 1e-5])
def test_any_split_gives_the_same_sketch(device, error):
    x = torch.randn(600_000).double() ** 7
    x[:5] = torch.tensor([math.nan, math.inf, -math.inf, -0.0, 0.0])
    x.view(torch.int64)[5] = 0x7FF0000000000001  # a NaN that differs from infinity in its last bit
    whole, merged = QuantileSketch(error).update(x.to(device)), QuantileSketch(error)
    for part in x.to(device).tensor_split([3, 3, 1000, 400_000])[::-1]:
        merged.merge(QuantileSketch(error).update(part))
    assert plain(merged) == plain(whole)
    assert_within_error(whole, x)


def test_the_state_is_bounded():
    sketch = QuantileSketch()
    for _ in range(5):
        sketch.update(torch.rand(200_000) * 0.99 + 1)
    assert len(sketch.state_dict()["keys"]) <= 64


def test_every_layout():
    x = torch.randn(30, 40).relu()
    for other in layouts_of(x):
        assert plain(QuantileSketch().update(other)) == plain(QuantileSketch().update(x))


def test_results_take_the_shape_of_q():
    sketch = QuantileSketch().update([0, 0, 0, math.inf])
    assert sketch.quantile(0.5).shape == () and sketch.quantile(0.5).dtype == torch.float64
    assert sketch.quantile([[0.0], [1.0]]).tolist() == [[0], [math.inf]]


def test_saving_and_loading():
    with torch.inference_mode():
        sketch = QuantileSketch(0.05).update(torch.tensor([1, -2, math.nan]))
    loaded = QuantileSketch().load_state_dict(through_a_file(sketch.state_dict()))
    assert plain(loaded) == plain(sketch) == plain(pickle.loads(pickle.dumps(sketch)))
    assert (loaded.update([4]).count, sketch.count) == (3, 2)
    assert "count=2, nan=1" in repr(sketch)


def test_format_version_1_loads():
    buckets = {"keys": torch.tensor([-65536, 65472]), "counts": torch.tensor([1, 2])}
    state = {"kind": "QuantileSketch", "version": 1, "relative_error": 0.01, "nan": 0, **buckets}
    assert QuantileSketch().load_state_dict(state).quantile([0, 1]).tolist() == [-2.015625, 1.0078125]


def test_refusals_leave_the_state():
    sketch = QuantileSketch().update([1, 2])
    before = plain(sketch)
    for call, words in [
        (lambda: sketch.update("text"), "real numbers"),
        (lambda: sketch.merge(QuantileSketch(0.1)), "relative_error"),
        (lambda: sketch.merge(RunningMoments()), "another QuantileSketch"),
        (lambda: sketch.load_state_dict({**sketch.state_dict(), "counts": torch.ones(5)}), "damaged"),
        (lambda: sketch.quantile(99), "between 0 and 1"),
        (lambda: sketch.quantile(math.nan), "between 0 and 1"),
        (lambda: QuantileSketch().update([math.nan]).quantile(0.5), "no values"),
        (lambda: QuantileSketch(0), "relative_error"),
    ]:
        with pytest.raises((ValueError, TypeError), match=words):
            call()
    assert plain(sketch.update(torch.zeros(0))) == before
