from collections import UserDict, namedtuple
from types import SimpleNamespace

import pytest
import torch
from support import MiB
from torch import nn

from nbutils.memory import run_capped
from nbutils.streaming import channel_mean_std

Labelled = namedtuple("Labelled", "label image")


def assert_stats_of(stats, outputs):
    std, mean = torch.std_mean(outputs.double(), (0, 2, 3), correction=0, keepdim=True)
    torch.testing.assert_close(stats, {"mean": mean.float(), "std": std.float()})


@pytest.mark.parametrize(
    ("wrap", "key"),
    [
        (lambda x: x, None),
        (lambda x: x.numpy(), None),
        (lambda x: [x, torch.zeros(len(x))], None),
        (lambda x: {"image": x}, None),
        (lambda x: SimpleNamespace(image=x), None),
        (lambda x: Labelled(0, x), None),
        (lambda x: UserDict(pixel_values=x), "pixel_values"),
        (lambda x: (0, x), 1),
        (lambda x: {"a": [x]}, lambda batch: batch["a"][0]),
    ],
)
def test_batch_forms_from_a_generator(wrap, key):
    x = torch.randn(33, 3, 4, 4)
    assert_stats_of(channel_mean_std((wrap(part) for part in x.split(32)), key=key), x)


def test_one_tensor_is_one_batch_and_sizes_may_differ():
    x = torch.randn(5, 3, 4, 4)
    assert_stats_of(channel_mean_std(x), x)
    stats = channel_mean_std([torch.zeros(1, 1, 3, 3), torch.full((1, 1, 1, 1), 10.0), torch.empty(0)])
    assert (stats["mean"].item(), stats["std"].item()) == (1, 3)
    assert channel_mean_std(x, channel_dim=-1)["std"].shape == (1, 1, 1, 4)


def test_a_model_runs_in_eval_mode_and_is_left_as_it_was(device):
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Dropout()).to(
        device
    )
    model[1].eval()
    x = torch.randn(6, 3, 5, 5)
    with torch.inference_mode():
        stats = channel_mean_std(x.double().split(4), model)
    channel_mean_std(x, model)
    with pytest.raises(RuntimeError):
        channel_mean_std(x[:, :2], model)
    assert [layer.training for layer in model] == [True, False, True, True]
    assert model[2].num_batches_tracked == 0
    assert x.min() < 0
    assert not stats["std"].is_inference()
    assert_stats_of(stats, model.eval()(x.to(device)).detach())


@pytest.mark.parametrize(
    ("batches", "model", "text"),
    [
        (iter([]), None, "used up"),
        ([{"pixels": 1}], None, "pixels"),
        (["a.png"], None, "key="),
        ({"image": torch.ones(1, 1)}, None, "in a list"),
        (torch.ones(1, 1), lambda x: (x, x), "returned tuple"),
    ],
)
def test_bad_input(batches, model, text):
    with pytest.raises((ValueError, TypeError), match=text):
        channel_mean_std(batches, model)


@pytest.mark.linux
def test_the_peak_is_flat_at_ten_times_the_images():
    def run(count):
        return channel_mean_std((torch.rand(1, 3, 56, 56) for _ in range(count)), nn.Conv2d(3, 384, 1))

    few, many = (run_capped(run, count, limit="128MiB") for count in (30, 300))
    assert few.status == many.status == "ok"
    assert many.peak == pytest.approx(few.peak, rel=0.1, abs=16 * MiB)


@pytest.mark.linux
def test_the_holes_that_a_model_leaves_in_the_heap_do_not_pile_up():
    def run():
        walls = []
        torch.empty(30 * MiB, dtype=torch.uint8)  # once this is freed, glibc puts smaller blocks in its heap

        def model(x):
            # Each is larger than the last, and a wall that is never written keeps the holes apart.
            activations = torch.ones(MiB + 2**15 * len(walls))
            walls.append(torch.empty(4 * MiB))
            return x + activations[0]

        return channel_mean_std([torch.rand(2, 3)] * 40, model)

    outcome = run_capped(run, limit="1GiB")
    assert outcome.status == "ok" and outcome.peak < 48 * MiB
