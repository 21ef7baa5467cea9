"""Hypothesis strategies for awkward tensors."""

import numpy as np
import torch
from hypothesis import strategies as st
from support import REAL_DTYPES


def elements(dtype, *, nan=True):
    if dtype == torch.bool:
        return st.booleans()
    if not dtype.is_floating_point:
        return st.integers(torch.iinfo(dtype).min, torch.iinfo(dtype).max) | st.integers(0, 9)
    info = torch.finfo(dtype)
    ends = [0.0, -0.0, info.max, -info.max, info.tiny, info.tiny * info.eps, np.inf, -np.inf]
    anything = st.floats(width=64 if dtype == torch.float64 else 32, allow_nan=nan)
    return anything | st.floats(-3, 3) | st.sampled_from(ends + [np.nan] * nan)


@st.composite
def tensors(draw, *, nan=True, min_size=1):
    dtype = draw(st.sampled_from([*REAL_DTYPES, torch.float32, torch.float64, torch.float64]))
    values = draw(st.lists(elements(dtype, nan=nan), min_size=min_size, max_size=40))
    x = torch.tensor(values, dtype=torch.float64 if dtype.is_floating_point else dtype).to(dtype)
    return x.repeat(draw(st.sampled_from([1, 1, 3, 100])))


def as_float64(x):
    return x.detach().cpu().double().numpy().ravel()


def layouts_of(x):
    """The values of a matrix, stored in every other way."""
    frozen = x.numpy().copy()
    frozen.flags.writeable = False
    strided = [x.T, x.repeat_interleave(2, 1)[:, ::2], x.clone().requires_grad_() * 1]
    arrays = [x.numpy()[::-1], x.numpy().astype(">f8"), frozen, x.tolist()]
    return [*strided, *arrays, x.to_sparse(), x.to_sparse_csr()]
