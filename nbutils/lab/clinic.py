"""Runs a loop under `watch` in the sandbox, and keeps what it saw even if the process dies."""

import pickle
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes

from nbutils._core.sizes import MiB, Size
from nbutils.lab import plots
from nbutils.lab.experiment import Run
from nbutils.memory import Forecast, Outcome, watch
from nbutils.memory._tracking import read_counter

Loop = Callable[[Iterable[int], bool], object]


class Visit(NamedTuple):
    outcome: Outcome
    forecast: Forecast
    growth_by_step: np.ndarray


def examine(run: Run, loop: Loop, fixed: bool, steps: int, limit: Size) -> Visit:
    with tempfile.TemporaryDirectory() as name:
        folder, method = Path(name), "fixed" if fixed else "leaking"
        outcome = run.measure(
            loop.__name__, method, _watched, loop, fixed, steps, folder, run.device, limit=limit
        )
        if not (folder / "forecast").exists():
            raise RuntimeError(f"not even one step fits under the cap: raise `limit`. {outcome.error}")
        sizes = np.array((folder / "sizes").read_text().split(), int)
        visit = Visit(outcome, pickle.loads((folder / "forecast").read_bytes()), sizes - sizes[0])
    run.record(loop.__name__, method, forecast_step=visit.forecast.failing_step, last_step=len(sizes))
    return visit


def _watched(loop: Loop, fixed: bool, steps: int, folder: Path, device: str) -> None:
    warnings.filterwarnings("ignore", ".*If this continues")  # the notebook shows the whole report instead
    watched = watch(range(steps), device=device)

    def noted() -> Iterator[int]:
        with (folder / "sizes").open("w", buffering=1) as sizes:
            for step in watched:
                print(read_counter(torch.device(device))[0], file=sizes)
                if step < 24:
                    (folder / "next").write_bytes(pickle.dumps(watched.report()))
                    (folder / "next").replace(folder / "forecast")
                yield step

    loop(noted(), fixed)


def draw(axes: Axes, leaking: Visit, fixed: Visit) -> None:
    """Memory by step for both versions of a loop, and the forecast."""
    for method, visit in (("leaking", leaking), ("fixed", fixed)):
        steps = np.arange(len(visit.growth_by_step)) + 1
        axes.plot(steps, visit.growth_by_step / MiB, color=plots.colour(method), label=method)
    if leaking.outcome.status != "ok":
        axes.plot(
            len(leaking.growth_by_step), leaking.growth_by_step[-1] / MiB, "X", color=plots.RED, markersize=10
        )
    if leaking.forecast.failing_step:
        axes.axvline(leaking.forecast.failing_step, color=plots.BLACK, linestyle=":", label="forecast end")
