"""Runs a loop under `watch` in the sandbox, and keeps what it saw even if the process dies."""

import pickle
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from nbutils._core.sizes import MiB, Size
from nbutils.lab import plots
from nbutils.lab.experiment import Run
from nbutils.lab.journal import Loop, run_watched
from nbutils.memory import Forecast, Outcome


class Visit(NamedTuple):
    outcome: Outcome
    forecast: Forecast
    growth_by_step: np.ndarray


def examine(run: Run, loop: Loop, fixed: bool, steps: int, limit: Size) -> Visit:
    with tempfile.TemporaryDirectory() as name:
        folder, method = Path(name), "fixed" if fixed else "leaking"
        outcome = run.measure(
            loop.__name__, method, run_watched, loop, fixed, steps, folder, run.device, limit=limit
        )
        if not (folder / "forecast").exists():
            raise RuntimeError(f"not even one step fits under the cap: raise `limit`. {outcome.error}")
        sizes = np.array((folder / "sizes").read_text().split(), int)
        visit = Visit(outcome, pickle.loads((folder / "forecast").read_bytes()), sizes - sizes[0])
    run.record(loop.__name__, method, forecast_step=visit.forecast.failing_step, last_step=len(sizes))
    return visit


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
