import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import REAL_DTYPES, MiB, through_a_file

from nbutils.memory import run_capped
from nbutils.streaming import RunningMoments


def two_pass(x, channel_dim=1):
    values = x.detach().cpu().double().numpy()
    rows = values.reshape(1, -1) if channel_dim is None else np.moveaxis(values, channel_dim, 0)
    rows = np.ascontiguousarray(rows.reshape(len(rows), -1))
    return rows.mean(1), rows.std(1)


def assert_matches(moments, x, channel_dim=1):
    mean, std = two_pass(x, channel_dim)
    assert moments.count == x.numel() // len(mean)
    np.testing.assert_allclose(moments.std().cpu(), std, rtol=1e-9, atol=0)
    assert (np.abs(moments.mean().cpu().numpy() - mean) <= 1e-12 * (np.abs(mean) + std)).all()


def in_layout(x, order, gaps):
    """The same values, with axes stored in `order` and perhaps every other slot unused."""
    stored = x.permute(order).contiguous()
    if gaps:
        stored = torch.stack([stored, stored], -1)[..., 0]
    return stored.permute(np.argsort(order).tolist())


@given(
    shape=st.tuples(st.integers(2, 40), st.integers(1, 7), st.integers(1, 9), st.integers(2, 30)),
    ratio=st.sampled_from([0, 1, -1e3, 1e5, 1e6, -1e6]),
    scale=st.sampled_from([1e-20, 1e-3, 1, 1e20]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    channel_dim=st.sampled_from([1, 2, -3, None]),
    order=st.permutations(range(4)),
    gaps=st.booleans(),
    cuts=st.lists(st.integers(0, 40), max_size=12),
    merging=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_any_split_and_layout(
    device, shape, ratio, scale, dtype, channel_dim, order, gaps, cuts, merging, seed
):
    x = torch.from_numpy((np.random.default_rng(seed).normal(size=shape) + ratio) * scale).to(device, dtype)
    moments = RunningMoments(channel_dim)
    for part in x.tensor_split(sorted(cuts)):
        part = in_layout(part, order, gaps)
        moments.merge(RunningMoments(channel_dim).update(part)) if merging else moments.update(part)
    assert_matches(moments, x, channel_dim)


@pytest.mark.parametrize(
    "shape", [(9, 5, 200, 200), (1, 3, 700, 700), (300_000, 5), (40_000, 8, 3), (3, 1, 400_001)]
)
@pytest.mark.parametrize("first", [1e6, 0, 1e12])
@pytest.mark.parametrize("gaps", [False, True])
def test_batches_larger_than_a_block_and_an_outlier_as_origin(device, shape, first, gaps):
    x = torch.randn(shape, dtype=torch.float64) + 1e6
    x.view(-1)[0] = first
    assert_matches(RunningMoments().update(in_layout(x.to(device), list(range(x.ndim)), gaps)), x)


def test_thousands_of_single_values(device):
    x = torch.randn(3000, 2, dtype=torch.float64) + 1e6
    moments = RunningMoments()
    for row in x.to(device).split(1):
        moments.update(row)
    assert_matches(moments, x)


@given(
    st.floats(allow_nan=False, allow_infinity=False), st.lists(st.integers(1, 5000), min_size=1, max_size=4)
)
def test_a_constant_has_exactly_no_spread(device, value, sizes):
    moments = RunningMoments()
    for size in sizes:
        moments.update(torch.full((3, 2, size), value, dtype=torch.float64, device=device))
    assert (moments.std().tolist(), moments.mean().tolist()) == ([0, 0], [value, value])


@pytest.mark.parametrize("dtype", REAL_DTYPES)
def test_every_dtype_at_the_top_of_its_range(device, dtype):
    top = (
        1.9
        if dtype == torch.bool
        else min((torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max, 1e100)
    )
    x = (torch.rand(6, 3, 20, dtype=torch.float64) * top).floor().to(dtype)
    assert_matches(RunningMoments().update(x.to(device)), x)


def test_small_cases(device):
    assert RunningMoments(None).update(torch.tensor([50000.0, 50002.0], device=device)).std().item() == 1
    one = RunningMoments(None).update(torch.tensor(7.0, device=device)).update(torch.empty(0))
    assert (one.count, one.mean().item(), one.var().item()) == (1, 7, 0)
    assert RunningMoments(None).update(np.array([1, 2, 3])).var(correction=1).item() == 1
    assert RunningMoments().update(torch.eye(2, device=device).to_sparse()).mean().tolist() == [0.5, 0.5]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("where", [0, -1])
def test_a_nan_or_infinity_spoils_its_own_channel(device, bad, where):
    x = torch.randn(8, 3, 50, device=device)
    x[where, 1, where] = bad
    moments = RunningMoments().update(x)
    assert moments.mean().isnan().tolist() == moments.std().isnan().tolist() == [False, True, False]


@pytest.mark.parametrize(
    "form",
    [lambda m: m, lambda m: m.long(), lambda m: m[..., None], lambda m: m[..., None].expand(-1, -1, 4)],
)
@pytest.mark.parametrize("channel_dim", [-1, None])
@pytest.mark.parametrize("tokens", [5, 40_000])
def test_a_mask_leaves_out_padding(device, form, channel_dim, tokens):
    x, mask = torch.randn(3, tokens, 4, device=device), torch.rand(3, tokens) > 0.4
    x[~mask] = torch.nan
    moments = RunningMoments(channel_dim).update(x, form(mask)).update(x, form(mask & False))
    assert_matches(moments, x[mask], channel_dim)


@pytest.mark.parametrize(
    ("action", "text"),
    [
        (lambda m: m.update(torch.ones(2, 4)), "4 channels after 3"),
        (lambda m: m.update(torch.ones(3)), "channel_dim=None"),
        (lambda m: m.update(torch.ones(2, 3), torch.ones(5)), "mask of shape"),
        (lambda m: m.update(torch.ones(2, 3), torch.tensor([0.5, 1])), "weights"),
        (lambda m: m.update(torch.ones(3, 3), torch.eye(3)), "between channels"),
        (lambda m: m.update("text"), "x must be"),
        (lambda m: m.merge(RunningMoments(0)), "channel_dim"),
        (lambda m: m.merge(3), "another RunningMoments"),
        (lambda m: m.var(correction=4), "correction"),
        (lambda m: m.load_state_dict(m.state_dict() | {"version": 99}), "upgrade"),
        (lambda m: m.load_state_dict(m.state_dict() | {"m2": None}), "damaged"),
        (lambda m: m.load_state_dict({"weight": 1}), "expected the state_dict"),
    ],
)
def test_a_refusal_changes_nothing(action, text):
    x = torch.randn(4, 3)
    moments = RunningMoments().update(x)
    with pytest.raises((ValueError, TypeError), match=text):
        action(moments)
    assert_matches(moments, x)


def test_reading_an_empty_one():
    for read in (RunningMoments.mean, RunningMoments.var, RunningMoments.std):
        with pytest.raises(ValueError, match="no values"):
            read(pickle.loads(pickle.dumps(RunningMoments())))


def test_saving_resuming_and_inference_mode(device):
    x = torch.randn(9, 3, device=device)
    with torch.inference_mode():
        first = RunningMoments(-1).update(x[:4])
    for copy in (
        RunningMoments().load_state_dict(through_a_file(first.state_dict())),
        pickle.loads(pickle.dumps(first)),
        first,
    ):
        assert_matches(copy.update(x[4:]), x)
        assert repr(copy) == "RunningMoments(channel_dim=-1, channels=3, count=9)"
    assert_matches(first.merge(first), torch.cat([x, x]))


def test_a_version_1_state_opens():
    vectors = {
        name: torch.tensor([value]) for name, value in (("origin", 0.0), ("offset", 1.0), ("m2", 90.0))
    }
    state = {"kind": "RunningMoments", "version": 1, "channel_dim": None, "count": 10, **vectors}
    moments = RunningMoments().load_state_dict(state)
    assert (moments.mean().item(), moments.std().item()) == (1, 3)


def test_the_input_is_neither_changed_nor_kept(device):
    x = torch.randn(4, 3, 20, dtype=torch.float64, device=device, requires_grad=True) * 2
    original, storage = x.detach().clone(), weakref.ref(x.untyped_storage())
    moments = RunningMoments().update(x)
    assert torch.equal(x, original)
    del x
    assert storage() is None
    assert not moments.mean().requires_grad


def test_threads_and_forked_workers():
    x = torch.randn(8, 4, 100_000)

    def std(_):
        torch.set_num_threads(2)
        return RunningMoments().update(x).std()

    threads = torch.get_num_threads()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(std, range(8)))
    results += torch.utils.data.DataLoader(
        range(2), num_workers=1, collate_fn=std, multiprocessing_context="fork", timeout=60
    )
    torch.set_num_threads(threads)
    for result in results:
        np.testing.assert_allclose(result, two_pass(x)[1], rtol=1e-12)


@pytest.mark.linux
def test_a_strided_half_batch_is_never_converted_whole():
    x = torch.ones(32, 16, 256, 256, dtype=torch.half)
    outcome = run_capped(lambda: RunningMoments().update(x[..., ::2]).count, limit="16MiB")
    assert outcome.value == 32 * 256 * 128
    assert outcome.peak < 12 * MiB
